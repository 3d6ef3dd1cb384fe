"""Sees each admitted request through the workers, in as many attempts as it takes.

A split request goes like this:

    router ── Run(hand_off) ─▶ prefill
    router ◀─ Offer ────────── prefill     the prompt's last step is under way
    router ── Run(source) ───▶ decode      which starts to pull the KV
    router ◀─ first Token ──── prefill
    router ── Proceed ───────▶ decode      unless that token ended the request
    router ◀─ Commit, Tokens ─ decode

The router keeps every token so far. If any of this fails, it starts a new attempt from those
tokens on a single worker. Late news of an earlier attempt is ignored.
"""

from hotstage.protos.worker_pb2 import (
    Cancel,
    Command,
    Commit,
    Failure,
    Offer,
    Proceed,
    Report,
    Token,
)
from hotstage.router.control import errors
from hotstage.router.control.events import Ended, Failed, Output
from hotstage.router.control.failure_counts import FailureCounts
from hotstage.router.control.migration import Mover
from hotstage.router.control.outbox import Outbox
from hotstage.router.errors import ApiError
from hotstage.router.scheduling.demand import Demand
from hotstage.router.scheduling.dispatcher import Dispatcher
from hotstage.router.scheduling.ledger import WorkerRecord
from hotstage.router.scheduling.placement import Path
from hotstage.router.scheduling.request_state import Move, RequestState


class Attempts:
    def __init__(
        self,
        workers: dict[str, WorkerRecord],
        dispatcher: Dispatcher,
        demand: Demand,
        failure_counts: FailureCounts,
        outbox: Outbox,
    ) -> None:
        self.entries: dict[str, RequestState] = {}
        self._workers = workers
        self._dispatcher = dispatcher
        self._demand = demand
        self._failure_counts = failure_counts
        self._outbox = outbox
        self._mover = Mover(dispatcher, outbox.send)
        self._stranded: dict[
            str, RequestState
        ] = {}  # By id. They wait until there is a worker again.

    def open(self, state: RequestState, path: Path | None, now: float) -> None:
        self.entries[state.request.id] = state
        self._place(state, now, path)

    def start(self, state: RequestState, path: Path, now: float) -> None:
        for target, seconds in self._dispatcher.newly_unreachable(state, path).items():
            self._outbox.warn(errors.unreachable(state, target, seconds))
        state.claim_prompt(path.prefill.worker)
        state.claim_decode(path.decode.worker)
        state.producer = path.prefill.worker if path.is_split else None
        self._run(state, path.prefill.worker, now)

    def read(self, report: Report, worker: WorkerRecord, now: float) -> None:
        for progress in report.progress:
            state = self._current(progress.request_id, progress.attempt)
            if state and worker is state.prefiller:
                amount = state.prompt_amount(worker, progress.tokens)
                worker.prompts.put(progress.request_id, state.group, amount)
        for offer in report.offers:
            self._note_offer(offer, worker, now)
        for commit in report.commits:
            self._note_commit(commit, worker, now)
        for token in report.tokens:
            state = self._current(token.request_id, token.attempt)
            if state and token.position == len(state.output_ids):
                self._take(state, token, worker, now)
        for failure in report.failures:
            key = failure.request_id, failure.attempt
            if state := self._current(*key) or self._moving(*key):
                self._note_failure(state, failure, worker, now)

    def recover(self, state: RequestState, lost: WorkerRecord, now: float) -> None:
        state.cached.pop(lost, None)
        if state.quarantine.is_fatal_loss(was_on_trial=lost.load.on_trial == state.request.id):
            self._outbox.warn(f"Request {state.request.id} kills workers, so it fails.")
            self.fail(state, errors.kills_workers())
        else:
            self._restart(state, "lost", now)

    def place_stranded(self, now: float) -> None:
        stranded, self._stranded = self._stranded, {}
        for state in stranded.values():
            self._place(state, now)

    def review_moves(self) -> None:
        self._mover.review(self.entries.values())

    def fail(self, state: RequestState, error: ApiError) -> None:
        self._outbox.add(Failed(state.request.id, error))
        self.end(state, "failed")

    def end(self, state: RequestState, ending: str) -> None:
        self._withdraw(state)
        self._dispatcher.close(state)
        self._demand.close(state)
        del self.entries[state.request.id]
        self._stranded.pop(state.request.id, None)
        self._outbox.add(Ended(state.conclude(ending)))

    def _current(self, request_id: str, attempt: int) -> RequestState | None:
        state = self.entries.get(request_id)
        return state if state and state.attempt == attempt else None

    def _moving(self, request_id: str, attempt: int) -> RequestState | None:
        state = self.entries.get(request_id)
        return state if state and state.move and state.move.attempt == attempt else None

    def _place(self, state: RequestState, now: float, path: Path | None = None) -> None:
        if not self._workers:
            self._stranded[state.request.id] = state
        elif state.output_ids or not self._dispatcher.hold_if_it_can_wait(state, now):
            self.start(state, path or self._dispatcher.path_now(state, now), now)

    def _run(
        self, state: RequestState, worker: WorkerRecord, now: float, source: Offer | None = None
    ) -> None:
        run = state.run(now, source)
        run.hand_off = worker is state.producer
        state.runs_on.append(worker)
        state.timeline.workers.append(worker.identity.id)
        self._outbox.send(worker, Command(run=run))

    def _note_offer(self, offer: Offer, producer: WorkerRecord, now: float) -> None:
        if state := self._current(offer.request_id, offer.attempt):
            self._hand_off(state, offer, producer, now)
        elif (state := self._moving(offer.request_id, offer.attempt)) and state.move:
            if not (offer.tokens and self._mover.pull(state, state.move, offer, now)):
                self._restart(state, "drained", now)
        else:  # For a move that has been called off, say. Its lease must not outlive it.
            cancel = Cancel(request_id=offer.request_id, attempt=offer.attempt)
            self._outbox.send(producer, Command(cancel=cancel))

    def _hand_off(
        self, state: RequestState, offer: Offer, producer: WorkerRecord, now: float
    ) -> None:
        self._mover.end(state)  # It is leaving anyway.
        state.claim_decode(None)  # The decoder that was best when the prompt began may not be now.
        if decoder := self._dispatcher.decoder_for(state, producer):
            state.claim_decode(decoder)
            self._run(state, decoder, now, source=offer)
        else:
            self._restart(state, "dropped", now)

    def _note_commit(self, commit: Commit, worker: WorkerRecord, now: float) -> None:
        key = commit.request_id, commit.attempt
        if (state := self._current(*key)) and state.producer:
            worker.note_copy(state.length, commit.copy_s, now)
            worker.note_source(state.producer.identity.id, commit)
            state.timeline.transfer_s = commit.delay_s
            state.runs_on.remove(state.producer)
            state.producer = None
        elif (state := self._moving(*key)) and (move := state.move):
            worker.note_source(move.source.identity.id, commit)
            if not self._mover.goes_another_round(state, move, worker):
                self._switch(state, move, worker, now)

    def _switch(self, state: RequestState, move: Move, target: WorkerRecord, now: float) -> None:
        """The pull is let go last, so that the request is first in line for its place."""
        state.move = None
        self._begin_anew(state, "drained")
        state.cached = {target: move.tokens}
        state.claim_prompt(target)
        state.claim_decode(target)
        self._run(state, target, now)
        self._mover.let_go(state, move)

    def _take(self, state: RequestState, token: Token, worker: WorkerRecord, now: float) -> None:
        request, finish_reason = state.request, token.finish_reason
        if not state.output_ids:
            state.cached_tokens = token.cached_tokens
        state.output_ids.append(token.id)
        state.quarantine.note_token()
        state.timeline.note_token(now)
        if state.prefiller:
            self._dispatcher.note_cached(state, worker)
            state.claim_prompt(None)
            state.timeline.prefill_s += token.prefill_s
        text = "" if finish_reason == "stop" else request.text.push(token.id)
        if finish_reason and not request.text.stopped:
            text += request.text.flush()
        if request.text.stopped:
            finish_reason = "stop"
        self._outbox.add(Output(request.id, token, text, finish_reason, request.index))

        if finish_reason:
            self._dispatcher.note_cached(state, worker)
            if token.finish_reason and worker is not state.producer:
                state.runs_on.remove(worker)  # It has ended the request itself.
            self._dispatcher.lengths.learn(request, len(state.output_ids))
            self.end(state, finish_reason)
        elif worker is state.producer and state.decoder:
            proceed = Proceed(request_id=request.id, attempt=state.attempt, token_id=token.id)
            self._outbox.send(state.decoder, Command(proceed=proceed))

    def _note_failure(
        self, state: RequestState, failure: Failure, worker: WorkerRecord, now: float
    ) -> None:
        if failure.is_grammars_fault:
            self.fail(state, errors.schema_too_hard(failure.reason))
            return
        reason = f"{worker.identity.id} dropped it: {failure.reason}"
        self._outbox.warn(f"Request {failure.request_id}: {reason}")
        if state.quarantine.is_fatal_drop():
            self.fail(state, errors.dropped_too_often(reason))
        else:
            self._restart(state, "dropped", now)

    def _restart(self, state: RequestState, cause: str, now: float) -> None:
        self._begin_anew(state, cause)
        self._place(state, now)

    def _begin_anew(self, state: RequestState, cause: str) -> None:
        self._withdraw(state)
        state.attempt = state.new_attempt()
        self._failure_counts.restarts[cause] += 1

    def _withdraw(self, state: RequestState) -> None:
        """Cancel this attempt wherever it may still be."""
        self._mover.end(state)
        cancel = Cancel(request_id=state.request.id, attempt=state.attempt)
        for worker in reversed(state.runs_on):
            self._outbox.send(worker, Command(cancel=cancel))
        state.runs_on.clear()
        state.claim_prompt(None)
        state.claim_decode(None)
        state.producer = None
