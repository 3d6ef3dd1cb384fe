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

from hotstage.kv_cache.block_pool import BLOCK_TOKENS
from hotstage.protos.worker_pb2 import Cancel, Command, Offer, Share
from hotstage.router.scheduling.dispatcher import Dispatcher
from hotstage.router.scheduling.ledger import WorkerRecord
from hotstage.router.scheduling.request_state import Entry, Move

GAP_SHARE = 1 / 8  # Several requests may change workers in one step.
MAX_ROUNDS = 4


class Mover:
    def __init__(self, dispatcher: Dispatcher, send: Callable[[WorkerRecord, Command], None]):
        self._dispatcher = dispatcher
        self._send = send

    def review(self, entries: Iterable[Entry]) -> None:
        """After any change in who drains or runs."""
        for entry in entries:
            if (move := entry.move) and not self._is_sound(move):
                entry.claim_decode(move.source if move.target else entry.decoder)
                self.end(entry)
            host = entry.runs_on[-1] if entry.runs_on else None
            if host and self._must_leave(host) and not entry.move:
                self._ask(entry, Move(host, entry.new_attempt()))

    def goes_another_round(self, entry: Entry, move: Move, target: WorkerRecord) -> bool:
        """Once a pull is whole. It does if the tokens since would take the target too long."""
        behind = entry.length - move.tokens
        is_quick = (
            target.costs.chunk_s(move.tokens, behind) <= GAP_SHARE * entry.route.slo.max_gap_s
        )
        if is_quick or behind < 2 * BLOCK_TOKENS or move.round == MAX_ROUNDS:
            return False
        self.let_go(entry, move)
        self._ask(entry, Move(move.source, entry.new_attempt(), target, round=move.round + 1))
        return True

    def pull(self, entry: Entry, move: Move, offer: Offer, now: float) -> bool:
        """Returns False if no worker can take the offered KV."""
        entry.claim_decode(None)
        move.target = move.target or self._dispatcher.heir_of(entry, move.source)
        if move.target is None:
            return False
        move.tokens = offer.tokens
        entry.claim_decode(move.target)
        run = entry.run(now, source=offer)
        run.attempt, run.only_pull = move.attempt, True
        run.ClearField("steering")
        self._send(move.target, Command(run=run))
        return True

    def end(self, entry: Entry) -> None:
        if move := entry.move:
            entry.move = None
            self.let_go(entry, move)

    def let_go(self, entry: Entry, move: Move) -> None:
        """Frees what the move holds, whether or not it was made."""
        cancel = Cancel(request_id=entry.request.id, attempt=move.attempt)
        for worker in filter(None, (move.target, move.source)):
            self._send(worker, Command(cancel=cancel))

    def _ask(self, entry: Entry, move: Move) -> None:
        entry.move = move
        share = Share(
            request_id=entry.request.id, attempt=entry.attempt, offer_attempt=move.attempt
        )
        self._send(move.source, Command(share=share))

    def _must_leave(self, worker: WorkerRecord) -> bool:
        return worker.load.draining and self._dispatcher.can_serve

    def _is_sound(self, move: Move) -> bool:
        is_welcome = move.target is None or self._dispatcher.may_place_on(move.target)
        return self._must_leave(move.source) and is_welcome
