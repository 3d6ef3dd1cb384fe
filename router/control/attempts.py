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
from hotstage.router.control import errors as excuses
from hotstage.router.control.events import Ended, Failed, Output
from hotstage.router.control.failure_counts import Setbacks
from hotstage.router.control.migration import Mover
from hotstage.router.control.outbox import Outbox
from hotstage.router.request import ApiError
from hotstage.router.scheduling.demand import Demand
from hotstage.router.scheduling.dispatcher import Dispatcher
from hotstage.router.scheduling.ledger import WorkerRecord
from hotstage.router.scheduling.placement import Path
from hotstage.router.scheduling.request_state import Entry, Move


class Attempts:
    def __init__(
        self,
        workers: dict[str, WorkerRecord],
        dispatcher: Dispatcher,
        demand: Demand,
        setbacks: Setbacks,
        outbox: Outbox,
    ) -> None:
        self.entries: dict[str, Entry] = {}
        self._workers = workers
        self._dispatcher = dispatcher
        self._demand = demand
        self._setbacks = setbacks
        self._outbox = outbox
        self._mover = Mover(dispatcher, outbox.send)
        self._stranded: dict[str, Entry] = {}  # By id. They wait until there is a worker again.

    def open(self, entry: Entry, path: Path | None, now: float) -> None:
        self.entries[entry.request.id] = entry
        self._place(entry, now, path)

    def start(self, entry: Entry, path: Path, now: float) -> None:
        for target, seconds in self._dispatcher.newly_unreachable(entry, path).items():
            self._outbox.warn(excuses.unreachable(entry, target, seconds))
        entry.claim_prompt(path.prefill.worker)
        entry.claim_decode(path.decode.worker)
        entry.holder = path.prefill.worker if path.is_split else None
        self._run(entry, path.prefill.worker, now)

    def read(self, report: Report, worker: WorkerRecord, now: float) -> None:
        for progress in report.progress:
            entry = self._current(progress.request_id, progress.attempt)
            if entry and worker is entry.prefiller:
                amount = entry.prompt_amount(worker, progress.tokens)
                worker.prompts.put(progress.request_id, entry.group, amount)
        for offer in report.offers:
            self._note_offer(offer, worker, now)
        for commit in report.commits:
            self._note_commit(commit, worker, now)
        for token in report.tokens:
            entry = self._current(token.request_id, token.attempt)
            if entry and token.position == len(entry.output_ids):
                self._take(entry, token, worker, now)
        for failure in report.failures:
            key = failure.request_id, failure.attempt
            if entry := self._current(*key) or self._moving(*key):
                self._note_failure(entry, failure, worker, now)

    def recover(self, entry: Entry, lost: WorkerRecord, now: float) -> None:
        entry.cached.pop(lost, None)
        if entry.blame.is_fatal_loss(was_on_trial=lost.load.on_trial == entry.request.id):
            self._outbox.warn(f"Request {entry.request.id} kills workers, so it fails.")
            self.fail(entry, excuses.kills_workers())
        else:
            self._restart(entry, "lost", now)

    def place_stranded(self, now: float) -> None:
        stranded, self._stranded = self._stranded, {}
        for entry in stranded.values():
            self._place(entry, now)

    def review_moves(self) -> None:
        self._mover.review(self.entries.values())

    def fail(self, entry: Entry, error: ApiError) -> None:
        self._outbox.add(Failed(entry.request.id, error))
        self.end(entry, "failed")

    def end(self, entry: Entry, ending: str) -> None:
        self._withdraw(entry)
        self._dispatcher.close(entry)
        self._demand.close(entry)
        del self.entries[entry.request.id]
        self._stranded.pop(entry.request.id, None)
        self._outbox.add(Ended(entry.conclude(ending)))

    def _current(self, request_id: str, attempt: int) -> Entry | None:
        entry = self.entries.get(request_id)
        return entry if entry and entry.attempt == attempt else None

    def _moving(self, request_id: str, attempt: int) -> Entry | None:
        entry = self.entries.get(request_id)
        return entry if entry and entry.move and entry.move.attempt == attempt else None

    def _place(self, entry: Entry, now: float, path: Path | None = None) -> None:
        if not self._workers:
            self._stranded[entry.request.id] = entry
        elif entry.output_ids or not self._dispatcher.hold_if_it_can_wait(entry, now):
            self.start(entry, path or self._dispatcher.path_now(entry, now), now)

    def _run(
        self, entry: Entry, worker: WorkerRecord, now: float, source: Offer | None = None
    ) -> None:
        run = entry.run(now, source)
        run.hand_off = worker is entry.holder
        entry.runs_on.append(worker)
        entry.timeline.workers.append(worker.identity.id)
        self._outbox.send(worker, Command(run=run))

    def _note_offer(self, offer: Offer, holder: WorkerRecord, now: float) -> None:
        if entry := self._current(offer.request_id, offer.attempt):
            self._hand_off(entry, offer, holder, now)
        elif (entry := self._moving(offer.request_id, offer.attempt)) and entry.move:
            if not (offer.tokens and self._mover.pull(entry, entry.move, offer, now)):
                self._restart(entry, "drained", now)
        else:  # For a move that has been called off, say. Its lease must not outlive it.
            cancel = Cancel(request_id=offer.request_id, attempt=offer.attempt)
            self._outbox.send(holder, Command(cancel=cancel))

    def _hand_off(self, entry: Entry, offer: Offer, holder: WorkerRecord, now: float) -> None:
        self._mover.end(entry)  # It is leaving anyway.
        entry.claim_decode(None)  # The decoder that was best when the prompt began may not be now.
        if decoder := self._dispatcher.decoder_for(entry, holder):
            entry.claim_decode(decoder)
            self._run(entry, decoder, now, source=offer)
        else:
            self._restart(entry, "dropped", now)

    def _note_commit(self, commit: Commit, worker: WorkerRecord, now: float) -> None:
        key = commit.request_id, commit.attempt
        if (entry := self._current(*key)) and entry.holder:
            worker.note_copy(entry.length, commit.copy_s, now)
            worker.note_source(entry.holder.identity.id, commit)
            entry.timeline.transfer_s = commit.delay_s
            entry.runs_on.remove(entry.holder)
            entry.holder = None
        elif (entry := self._moving(*key)) and (move := entry.move):
            worker.note_source(move.source.identity.id, commit)
            if not self._mover.goes_another_round(entry, move, worker):
                self._switch(entry, move, worker, now)

    def _switch(self, entry: Entry, move: Move, target: WorkerRecord, now: float) -> None:
        """The pull is let go last, so that the request is first in line for its place."""
        entry.move = None
        self._begin_anew(entry, "drained")
        entry.cached = {target: move.tokens}
        entry.claim_prompt(target)
        entry.claim_decode(target)
        self._run(entry, target, now)
        self._mover.let_go(entry, move)

    def _take(self, entry: Entry, token: Token, worker: WorkerRecord, now: float) -> None:
        request, finish_reason = entry.request, token.finish_reason
        if not entry.output_ids:
            entry.cached_tokens = token.cached_tokens
        entry.output_ids.append(token.id)
        entry.blame.note_token()
        entry.timeline.note_token(now)
        if entry.prefiller:
            self._dispatcher.note_cached(entry, worker)
            entry.claim_prompt(None)
            entry.timeline.prefill_s += token.prefill_s
        text = "" if finish_reason == "stop" else request.text.push(token.id)
        if finish_reason and not request.text.stopped:
            text += request.text.flush()
        if request.text.stopped:
            finish_reason = "stop"
        self._outbox.add(Output(request.id, token, text, finish_reason, request.index))

        if finish_reason:
            self._dispatcher.note_cached(entry, worker)
            if token.finish_reason and worker is not entry.holder:
                entry.runs_on.remove(worker)  # It has ended the request itself.
            self._dispatcher.lengths.learn(request, len(entry.output_ids))
            self.end(entry, finish_reason)
        elif worker is entry.holder and entry.decoder:
            proceed = Proceed(request_id=request.id, attempt=entry.attempt, token_id=token.id)
            self._outbox.send(entry.decoder, Command(proceed=proceed))

    def _note_failure(
        self, entry: Entry, failure: Failure, worker: WorkerRecord, now: float
    ) -> None:
        if failure.is_grammars_fault:
            self.fail(entry, excuses.schema_too_hard(failure.reason))
            return
        reason = f"{worker.identity.id} dropped it: {failure.reason}"
        self._outbox.warn(f"Request {failure.request_id}: {reason}")
        if entry.blame.is_fatal_drop():
            self.fail(entry, excuses.dropped_too_often(reason))
        else:
            self._restart(entry, "dropped", now)

    def _restart(self, entry: Entry, cause: str, now: float) -> None:
        self._begin_anew(entry, cause)
        self._place(entry, now)

    def _begin_anew(self, entry: Entry, cause: str) -> None:
        self._withdraw(entry)
        entry.attempt = entry.new_attempt()
        self._setbacks.restarts[cause] += 1

    def _withdraw(self, entry: Entry) -> None:
        """Cancel this attempt wherever it may still be."""
        self._mover.end(entry)
        cancel = Cancel(request_id=entry.request.id, attempt=entry.attempt)
        for worker in reversed(entry.runs_on):
            self._outbox.send(worker, Command(cancel=cancel))
        entry.runs_on.clear()
        entry.claim_prompt(None)
        entry.claim_decode(None)
        entry.holder = None
