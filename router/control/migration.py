"""Takes live requests off a draining worker, with their KV and without stopping them.

    router ── Share ──────────▶ source      which goes on decoding
    router ◀─ Offer ─────────── source      of its whole blocks so far
    router ── Run(only_pull) ─▶ target      which pulls them into its cache
    router ◀─ Commit ────────── target

If it has grown much meanwhile, another round pulls the new blocks. The request then starts again
on the target like any other that resumes, finds those blocks in the cache, and computes only its
last few tokens. If anything fails, it computes more.
"""

from collections.abc import Callable, Iterable

from hotstage.kv_cache.spec import BLOCK_TOKENS
from hotstage.protos.worker_pb2 import Cancel, Command, Offer, Share
from hotstage.router.scheduling.dispatcher import Dispatcher
from hotstage.router.scheduling.ledger import WorkerRecord
from hotstage.router.scheduling.request_state import Move, RequestState

GAP_SHARE = 1 / 8  # Several requests may change workers in one step.
MAX_ROUNDS = 4


class Mover:
    def __init__(self, dispatcher: Dispatcher, send: Callable[[WorkerRecord, Command], None]):
        self._dispatcher = dispatcher
        self._send = send

    def review(self, entries: Iterable[RequestState]) -> None:
        """After any change in who drains or runs."""
        for state in entries:
            if (move := state.move) and not self._is_sound(move):
                state.claim_decode(move.source if move.target else state.decoder)
                self.end(state)
            host = state.runs_on[-1] if state.runs_on else None
            if host and self._must_leave(host) and not state.move:
                self._ask(state, Move(host, state.new_attempt()))

    def goes_another_round(self, state: RequestState, move: Move, target: WorkerRecord) -> bool:
        """Once a pull is whole. It does if the tokens since would take the target too long."""
        behind = state.length - move.tokens
        is_quick = (
            target.costs.chunk_s(move.tokens, behind) <= GAP_SHARE * state.route.slo.max_gap_s
        )
        if is_quick or behind < 2 * BLOCK_TOKENS or move.round == MAX_ROUNDS:
            return False
        self.let_go(state, move)
        self._ask(state, Move(move.source, state.new_attempt(), target, round=move.round + 1))
        return True

    def pull(self, state: RequestState, move: Move, offer: Offer, now: float) -> bool:
        """Returns False if no worker can take the offered KV."""
        state.claim_decode(None)
        move.target = move.target or self._dispatcher.destination_of(state, move.source)
        if move.target is None:
            return False
        move.tokens = offer.tokens
        state.claim_decode(move.target)
        run = state.run(now, source=offer)
        run.attempt, run.only_pull = move.attempt, True
        run.ClearField("processors")
        self._send(move.target, Command(run=run))
        return True

    def end(self, state: RequestState) -> None:
        if move := state.move:
            state.move = None
            self.let_go(state, move)

    def let_go(self, state: RequestState, move: Move) -> None:
        """Frees what the move holds, whether or not it was made."""
        cancel = Cancel(request_id=state.request.id, attempt=move.attempt)
        for worker in filter(None, (move.target, move.source)):
            self._send(worker, Command(cancel=cancel))

    def _ask(self, state: RequestState, move: Move) -> None:
        state.move = move
        share = Share(
            request_id=state.request.id, attempt=state.attempt, offer_attempt=move.attempt
        )
        self._send(move.source, Command(share=share))

    def _must_leave(self, worker: WorkerRecord) -> bool:
        return worker.load.draining and self._dispatcher.can_serve

    def _is_sound(self, move: Move) -> bool:
        is_welcome = move.target is None or self._dispatcher.may_place_on(move.target)
        return self._must_leave(move.source) and is_welcome
