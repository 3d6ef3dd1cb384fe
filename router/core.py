"""The router's logic: `handle(event, now)` returns actions, and does no I/O.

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

import math
from collections import Counter

from hotstage.core.step_time import StepCosts
from hotstage.policy.types import Placement, Policy
from hotstage.protos.worker_pb2 import (
    Cancel,
    Command,
    Commit,
    Costs,
    Failure,
    Offer,
    Proceed,
    Report,
    Token,
)
from hotstage.router import excuses
from hotstage.router.events import (
    Abandoned,
    Action,
    Drained,
    Ended,
    Event,
    Failed,
    Output,
    Paused,
    PolicyEdited,
    Reported,
    Send,
    Submitted,
    Ticked,
    Warn,
    WorkerLost,
)
from hotstage.router.request import ApiError, Request
from hotstage.router.scheduling.demand import Demand
from hotstage.router.scheduling.dispatcher import Dispatcher
from hotstage.router.scheduling.entry import Entry, Move
from hotstage.router.scheduling.ledger import WorkerRecord
from hotstage.router.scheduling.moves import Mover
from hotstage.router.scheduling.placement import Path
from hotstage.router.scheduling.setbacks import Loss, Setbacks

NO_WORKER = "No worker is running"
NO_WORKER_PATIENCE_S = 30.0  # Open requests wait this long for Ray to bring one back.


class RouterCore:
    def __init__(self, policy: Policy, placement: Placement) -> None:
        self.workers: dict[str, WorkerRecord] = {}
        self.entries: dict[str, Entry] = {}
        self.dispatcher = Dispatcher(policy, placement, self.workers)
        self.transfers: Counter[str] = Counter()  # By transport.
        self.transfer_bytes: Counter[str] = Counter()
        self.setbacks = Setbacks()
        self.demand = Demand()
        self._mover = Mover(self.dispatcher, self._send)
        self._stranded: list[Entry] = []  # Since the last worker was lost.
        self._give_up_at = math.inf
        self._now = 0.0
        self._actions: list[Action] = []

    def handle(self, event: Event, now: float) -> list[Action]:
        self._now = now
        match event:
            case Reported(worker_id, report):
                self._read(worker_id, report)
            case Submitted(request):
                self._submit(request)
            case Abandoned(request_id):
                if entry := self.entries.get(request_id):
                    self._end(entry, "cancelled")
            case WorkerLost(worker_id):
                self._lose(self.workers.pop(worker_id))
            case PolicyEdited(policy):
                self.dispatcher.follow(policy)
                for worker in self.workers.values():
                    self._configure(worker)
            case Drained(worker_id, is_draining):
                self._send(self.workers[worker_id], Command(drain=is_draining))
            case Paused(classes):
                self.dispatcher.paused = classes
            case Ticked():
                self._tick()
        for entry, path in self.dispatcher.releases(now):
            self._start(entry, path)
        actions, self._actions = self._actions, []
        return actions

    @property
    def outage(self) -> str | None:
        """Why no new request can be served."""
        if self.dispatcher.can_serve:
            return None
        return "Every worker is draining" if self.workers else NO_WORKER

    def pool(self, role: str) -> list[WorkerRecord]:
        return [worker for worker in self.workers.values() if worker.identity.role == role]

    def _tick(self) -> None:
        if self._now >= self._give_up_at:
            for entry in list(self.entries.values()):
                self._fail(entry, excuses.unavailable(NO_WORKER))
        self.demand.update(list(self.workers.values()), self.dispatcher.rules, self._now)
        for worker in self.workers.values():
            worker.note_time(self._now)
            self._send(worker, Command(demand=self.demand.workers[worker.identity.role]))

    def _submit(self, request: Request) -> None:
        entry = self.dispatcher.enter(request)
        if outage := self.outage:
            self._turn_away(entry, excuses.unavailable(outage), "failed")
        else:
            self._admit(entry)
        self.demand.note_arrival(entry, is_taken=request.id in self.entries)

    def _admit(self, entry: Entry) -> None:
        request = entry.request
        verdict = self.dispatcher.admit(entry, self._now, self.entries.get(request.first_id))
        if verdict.refusal:
            self._turn_away(entry, excuses.overloaded(request.route, verdict.refusal), "refused")
        else:
            self.entries[request.id] = entry
            self._place(entry, verdict.path)

    def _read(self, worker_id: str, report: Report) -> None:
        if report.HasField("identity"):
            self._join(WorkerRecord(report.identity, report.load, _step_costs(report.costs)))
        worker = self.workers[worker_id]
        was_draining, worker.load = worker.load.draining, report.load
        if worker.load.draining != was_draining:
            self._note_workers_changed()
        if report.HasField("costs"):
            worker.costs = _step_costs(report.costs)
        if report.HasField("activity"):
            worker.activity = report.activity
        for progress in report.progress:
            entry = self._current(progress.request_id, progress.attempt)
            if entry and worker is entry.prefiller:
                amount = entry.prompt_amount(worker, progress.tokens)
                worker.prompts.put(progress.request_id, entry.group, amount)
        for offer in report.offers:
            self._note_offer(offer, worker)
        for commit in report.commits:
            self._note_commit(commit, worker)
        for token in report.tokens:
            entry = self._current(token.request_id, token.attempt)
            if entry and token.position == len(entry.output_ids):
                self._take(entry, token, worker)
        for failure in report.failures:
            key = failure.request_id, failure.attempt
            if entry := self._current(*key) or self._moving(*key):
                self._note_failure(entry, failure, worker_id)

    def _note_offer(self, offer: Offer, holder: WorkerRecord) -> None:
        if entry := self._current(offer.request_id, offer.attempt):
            self._hand_off(entry, offer, holder)
        elif (entry := self._moving(offer.request_id, offer.attempt)) and entry.move:
            if offer.tokens:
                self._mover.pull(entry, entry.move, offer, self._now)
            else:
                self._restart(entry, "drained")
        else:  # For a move that has been called off, say. Its lease must not outlive it.
            cancel = Cancel(request_id=offer.request_id, attempt=offer.attempt)
            self._send(holder, Command(cancel=cancel))

    def _note_failure(self, entry: Entry, failure: Failure, worker_id: str) -> None:
        if failure.is_grammars_fault:
            self._fail(entry, excuses.schema_too_hard(failure.reason))
            return
        reason = f"{worker_id} dropped it: {failure.reason}"
        self._actions.append(Warn(f"Request {failure.request_id}: {reason}"))
        if entry.blame.is_fatal_drop():
            self._fail(entry, excuses.dropped_too_often(reason))
        else:
            self._restart(entry, "dropped")

    def _current(self, request_id: str, attempt: int) -> Entry | None:
        entry = self.entries.get(request_id)
        return entry if entry and entry.attempt == attempt else None

    def _moving(self, request_id: str, attempt: int) -> Entry | None:
        entry = self.entries.get(request_id)
        return entry if entry and entry.move and entry.move.attempt == attempt else None

    def _place(self, entry: Entry, path: Path | None = None) -> None:
        if not self.workers:
            self._stranded.append(entry)
        elif entry.output_ids or not self.dispatcher.hold_if_it_can_wait(entry, self._now):
            self._start(entry, path or self.dispatcher.path_now(entry, self._now))

    def _start(self, entry: Entry, path: Path) -> None:
        for target, seconds in self.dispatcher.newly_unreachable(entry, path).items():
            self._actions.append(Warn(excuses.unreachable(entry, target, seconds)))
        entry.claim_prompt(path.prefill.worker)
        entry.claim_decode(path.decode.worker)
        entry.holder = path.prefill.worker if path.is_split else None
        self._run(entry, path.prefill.worker)

    def _hand_off(self, entry: Entry, offer: Offer, holder: WorkerRecord) -> None:
        self._mover.end(entry)  # It is leaving anyway.
        entry.claim_decode(None)  # The decoder that was best when the prompt began may not be now.
        if decoder := self.dispatcher.decoder_for(entry, holder):
            entry.claim_decode(decoder)
            self._run(entry, decoder, source=offer)
        else:
            self._restart(entry, "dropped")

    def _run(self, entry: Entry, worker: WorkerRecord, source: Offer | None = None) -> None:
        run = entry.run(self._now, source)
        run.hand_off = worker is entry.holder
        entry.runs_on.append(worker)
        entry.timeline.workers.append(worker.identity.id)
        self._send(worker, Command(run=run))

    def _take(self, entry: Entry, token: Token, worker: WorkerRecord) -> None:
        request, finish_reason = entry.request, token.finish_reason
        entry.output_ids.append(token.id)
        entry.blame.note_token()
        entry.timeline.note_token(self._now)
        if entry.prefiller:
            self.dispatcher.note_cached(entry, worker)
            entry.claim_prompt(None)
            entry.timeline.prefill_s += token.prefill_s
        text = "" if finish_reason == "stop" else request.text.push(token.id)
        if finish_reason and not request.text.stopped:
            text += request.text.flush()
        if request.text.stopped:
            finish_reason = "stop"
        self._actions.append(Output(request.id, token, text, finish_reason, request.index))

        if finish_reason:
            self.dispatcher.note_cached(entry, worker)
            if token.finish_reason and worker is not entry.holder:
                entry.runs_on.remove(worker)  # It has ended the request itself.
            self.dispatcher.lengths.learn(request, len(entry.output_ids))
            self._end(entry, finish_reason)
        elif worker is entry.holder and entry.decoder:
            proceed = Proceed(request_id=request.id, attempt=entry.attempt, token_id=token.id)
            self._send(entry.decoder, Command(proceed=proceed))

    def _note_commit(self, commit: Commit, worker: WorkerRecord) -> None:
        self.transfers[commit.transport] += 1
        self.transfer_bytes[commit.transport] += commit.size_bytes
        self.setbacks.fallbacks += commit.is_fallback
        key = commit.request_id, commit.attempt
        if (entry := self._current(*key)) and entry.holder:
            worker.note_copy(entry.length, commit.copy_s, self._now)
            worker.note_source(entry.holder.identity.id, commit)
            entry.timeline.transfer_s = commit.delay_s
            entry.runs_on.remove(entry.holder)
            entry.holder = None
        elif (entry := self._moving(*key)) and (move := entry.move):
            worker.note_source(move.source.identity.id, commit)
            if not self._mover.goes_another_round(entry, move, worker):
                self._switch(entry, move, worker)

    def _switch(self, entry: Entry, move: Move, target: WorkerRecord) -> None:
        """The pull is let go last, so that the request is first in line for its place."""
        entry.move = None
        self._begin_anew(entry, "drained")
        entry.cached = {target: move.tokens}
        entry.claim_prompt(target)
        entry.claim_decode(target)
        self._run(entry, target)
        self._mover.let_go(entry, move)

    def _join(self, worker: WorkerRecord) -> None:
        self.workers[worker.identity.id] = worker
        self._configure(worker)
        self._note_workers_changed()
        stranded, self._stranded, self._give_up_at = self._stranded, [], math.inf
        for entry in stranded:
            if entry.request.id in self.entries:
                self._place(entry)

    def _lose(self, worker: WorkerRecord) -> None:
        worker_id, rules = worker.identity.id, self.dispatcher.rules
        for other in self.workers.values():
            other.sources.pop(worker_id, None)
        self.dispatcher.note_workers_changed()
        if not self.workers:
            self._give_up_at = self._now + NO_WORKER_PATIENCE_S

        bereft = [entry for entry in self.entries.values() if worker in entry.runs_on]
        if bereft or not worker.load.draining:
            recompute_s = sum(worker.costs.chunk_s(0, entry.length) for entry in bereft)
            self.setbacks.note(Loss(worker_id, len(bereft), recompute_s))
            self._actions.append(Warn(f"Lost {worker_id}; requests to move: {len(bereft)}"))
        for entry in sorted(bereft, key=lambda entry: rules.rank(entry.route.traffic_class)):
            entry.cached.pop(worker, None)
            if entry.blame.is_fatal_loss(was_on_trial=worker.load.on_trial == entry.request.id):
                self._actions.append(
                    Warn(f"Request {entry.request.id} kills workers, so it fails.")
                )
                self._fail(entry, excuses.kills_workers())
            else:
                self._restart(entry, "lost")
        self._mover.review(self.entries.values())

    def _note_workers_changed(self) -> None:
        self.dispatcher.note_workers_changed()
        self._mover.review(self.entries.values())

    def _restart(self, entry: Entry, cause: str) -> None:
        self._begin_anew(entry, cause)
        self._place(entry)

    def _begin_anew(self, entry: Entry, cause: str) -> None:
        self._withdraw(entry)
        entry.attempt = entry.new_attempt()
        self.setbacks.restarts[cause] += 1

    def _fail(self, entry: Entry, error: ApiError) -> None:
        self._actions.append(Failed(entry.request.id, error))
        self._end(entry, "failed")

    def _turn_away(self, entry: Entry, error: ApiError, ending: str) -> None:
        self._actions += [Failed(entry.request.id, error), Ended(entry.conclude(ending))]

    def _end(self, entry: Entry, ending: str) -> None:
        self._withdraw(entry)
        self.dispatcher.close(entry)
        self.demand.close(entry)
        del self.entries[entry.request.id]
        self._actions.append(Ended(entry.conclude(ending)))

    def _withdraw(self, entry: Entry) -> None:
        """Cancel this attempt wherever it may still be."""
        self._mover.end(entry)
        cancel = Cancel(request_id=entry.request.id, attempt=entry.attempt)
        for worker in reversed(entry.runs_on):
            self._send(worker, Command(cancel=cancel))
        entry.runs_on.clear()
        entry.claim_prompt(None)
        entry.claim_decode(None)
        entry.holder = None

    def _configure(self, worker: WorkerRecord) -> None:
        self._send(worker, Command(configure=self.dispatcher.rules.for_workers))

    def _send(self, worker: WorkerRecord, command: Command) -> None:
        if self.workers.get(worker.identity.id) is worker:  # It may have been lost since.
            self._actions.append(Send(worker.identity.id, command))


def _step_costs(costs: Costs) -> StepCosts:
    return StepCosts(
        costs.step_s, costs.token_s, costs.sample_s, costs.context_s, costs.pair_s, costs.spread
    )
