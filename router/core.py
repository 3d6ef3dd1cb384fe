"""The router's logic: `handle(event, now)` returns actions, and does no I/O.

A split request goes like this:

    router ── Run(hand_off) ─▶ prefill
    router ◀─ Offer ────────── prefill     the prompt's last step is under way
    router ── Run(source) ───▶ decode      which starts to pull the KV
    router ◀─ first Token ──── prefill
    router ── Proceed ───────▶ decode      unless that token ended the request
    router ◀─ Commit, Tokens ─ decode

The router keeps every token so far. If any of this fails, it starts a new attempt from those
tokens on a single worker.
"""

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
    Run,
    Token,
)
from hotstage.router.dispatcher import Dispatcher
from hotstage.router.entry import Entry
from hotstage.router.events import (
    Abandoned,
    Action,
    Ended,
    Event,
    Failed,
    Output,
    PolicyEdited,
    Reported,
    Send,
    Submitted,
    Warn,
    WorkerLost,
)
from hotstage.router.ledger import WorkerRecord
from hotstage.router.placement import Path
from hotstage.router.request import ApiError, Request

MAX_ATTEMPTS = 3
NO_WORKER = "No worker is running. Try again when /health answers 200."


class RouterCore:
    def __init__(self, policy: Policy, placement: Placement) -> None:
        self.workers: dict[str, WorkerRecord] = {}
        self.entries: dict[str, Entry] = {}
        self.dispatcher = Dispatcher(policy, placement, self.workers)
        self.transfers: Counter[str] = Counter()  # By transport.
        self.transfer_bytes: Counter[str] = Counter()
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
        for entry, path in self.dispatcher.releases(now):
            self._start(entry, path)
        actions, self._actions = self._actions, []
        return actions

    def pool(self, role: str) -> list[WorkerRecord]:
        return [worker for worker in self.workers.values() if worker.identity.role == role]

    def _submit(self, request: Request) -> None:
        entry = self.dispatcher.enter(request)
        if not self.workers:
            self._turn_away(entry, _unavailable(NO_WORKER), "failed")
        elif refusal := self.dispatcher.admit(entry, self._now, self.entries.get(request.first_id)):
            error = ApiError(
                f"The route {request.route.name} is overloaded: {refusal.reason}. "
                f"Try again in {refusal.retry_after_s} s.",
                status=429,
                code="rate_limit_exceeded",
                retry_after_s=refusal.retry_after_s,
            )
            self._turn_away(entry, error, "refused")
        else:
            self.entries[request.id] = entry
            if not self.dispatcher.hold_if_it_can_wait(entry, self._now):
                self._start(entry, self.dispatcher.path_now(entry, self._now))

    def _read(self, worker_id: str, report: Report) -> None:
        if report.HasField("identity"):
            record = WorkerRecord(report.identity, report.load, _step_costs(report.costs))
            self.workers[worker_id] = record
            self.dispatcher.note_workers_changed()
            self._configure(record)
        worker = self.workers[worker_id]
        worker.load = report.load
        if report.HasField("costs"):
            worker.costs = _step_costs(report.costs)
        for progress in report.progress:
            entry = self._current(progress.request_id, progress.attempt)
            if entry and worker is entry.prefiller:
                amount = entry.prompt_amount(worker, progress.tokens)
                worker.prompts.put(progress.request_id, entry.group, amount)
        for offer in report.offers:
            if entry := self._current(offer.request_id, offer.attempt):
                self._hand_off(entry, offer)
        for commit in report.commits:
            self._note_commit(commit, worker)
        for token in report.tokens:
            entry = self._current(token.request_id, token.attempt)
            if entry and token.position == len(entry.output_ids):
                self._take(entry, token, worker)
        for failure in report.failures:
            if entry := self._current(failure.request_id, failure.attempt):
                self._note_failure(entry, failure, worker_id)

    def _note_failure(self, entry: Entry, failure: Failure, worker_id: str) -> None:
        if failure.is_grammars_fault:
            message = f"The answer could not follow the schema ({failure.reason}). Simplify it."
            self._fail(entry, ApiError(message, code="invalid_schema"))
            return
        reason = f"{worker_id} dropped it: {failure.reason}"
        self._actions.append(Warn(f"Request {failure.request_id}: {reason}"))
        self._retry(entry, reason)

    def _current(self, request_id: str, attempt: int) -> Entry | None:
        """Late news of an ended request or an earlier attempt is normal, and ignored."""
        entry = self.entries.get(request_id)
        return entry if entry and entry.attempt == attempt else None

    def _start(self, entry: Entry, path: Path) -> None:
        for target, seconds in self.dispatcher.newly_unreachable(entry, path).items():
            message = (
                f"Route {entry.route.name}: this hardware cannot meet the {target} target for a "
                f"prompt of {entry.length} tokens; alone it would take {seconds:.3g} s. Such "
                "requests are served as fast as they can be. Loosen the target in the policy file."
            )
            self._actions.append(Warn(message))
        entry.claim_prompt(path.prefill.worker)
        entry.claim_decode(path.decode.worker)
        entry.holder = path.prefill.worker if path.is_split else None
        self._run(entry, path.prefill.worker)

    def _hand_off(self, entry: Entry, offer: Offer) -> None:
        entry.claim_decode(None)  # The decoder that was best when the prompt began may not be now.
        if decoder := self.dispatcher.decoder_for(entry):
            entry.claim_decode(decoder)
            self._run(entry, decoder, source=offer)
        else:
            self._retry(entry, "no decode worker is running")

    def _run(self, entry: Entry, worker: WorkerRecord, source: Offer | None = None) -> None:
        request = entry.request
        run = Run(
            request_id=request.id,
            attempt=entry.attempt,
            traffic_class=entry.route.traffic_class,
            prompt_ids=request.prompt_ids,
            output_ids=entry.output_ids,
            max_tokens=request.max_tokens,
            stop_ids=request.stop_ids,
            sampling=request.sampling,
            hand_off=worker is entry.holder,
            source=source,
            terms=entry.terms(self._now),
            steering=request.steering,
            prompt_logprobs=None if entry.output_ids or source else request.prompt_logprobs,
            cache_scope=entry.cache_scope,
            speculation=request.route.speculation,
        )
        entry.runs_on.append(worker)
        entry.timeline.workers.append(worker.identity.id)
        self._send(worker, Command(run=run))

    def _take(self, entry: Entry, token: Token, worker: WorkerRecord) -> None:
        request, finish_reason = entry.request, token.finish_reason
        entry.output_ids.append(token.id)
        entry.timeline.note_token(self._now)
        if entry.prefiller:
            entry.note_cached_on(worker)
            entry.claim_prompt(None)
            entry.timeline.prefill_s += token.prefill_s
        text = "" if finish_reason == "stop" else request.text.push(token.id)
        if finish_reason and not request.text.stopped:
            text += request.text.flush()
        if request.text.stopped:
            finish_reason = "stop"
        self._actions.append(Output(request.id, token, text, finish_reason, request.index))

        if finish_reason:
            entry.note_cached_on(worker)
            if token.finish_reason and worker is entry.decoder:
                entry.runs_on.remove(worker)  # It has ended the request itself.
            self.dispatcher.lengths.learn(request, len(entry.output_ids))
            self._end(entry, finish_reason)
        elif worker is entry.holder and entry.decoder:
            proceed = Proceed(request_id=request.id, attempt=entry.attempt, token_id=token.id)
            self._send(entry.decoder, Command(proceed=proceed))

    def _note_commit(self, commit: Commit, worker: WorkerRecord) -> None:
        self.transfers[commit.transport] += 1
        self.transfer_bytes[commit.transport] += commit.size_bytes
        entry = self._current(commit.request_id, commit.attempt)
        if entry and entry.holder:
            worker.note_copy(entry.length, commit.copy_s, self._now)
            worker.note_source(entry.holder.identity.id, commit)
            entry.timeline.transfer_s = commit.delay_s
            entry.runs_on.remove(entry.holder)
            entry.holder = None

    def _lose(self, worker: WorkerRecord) -> None:
        self.dispatcher.note_workers_changed()
        for other in self.workers.values():
            other.sources.pop(worker.identity.id, None)
        # With no worker left, those that wait here are stranded too.
        stranded = [e for e in self.entries.values() if worker in e.runs_on or not self.workers]
        self._actions.append(Warn(f"Lost {worker.identity.id}; requests to move: {len(stranded)}"))
        for entry in stranded:
            self._retry(entry, f"{worker.identity.id} was lost")

    def _retry(self, entry: Entry, reason: str) -> None:
        self._withdraw(entry)
        entry.attempt += 1
        if not self.workers:
            self._fail(entry, _unavailable(NO_WORKER))
        elif entry.attempt < MAX_ATTEMPTS:
            self._start(entry, self.dispatcher.path_now(entry, self._now))
        else:
            message = f"The request failed {MAX_ATTEMPTS} times. The last time, {reason}."
            self._fail(entry, _unavailable(message))

    def _fail(self, entry: Entry, error: ApiError) -> None:
        self._actions.append(Failed(entry.request.id, error))
        self._end(entry, "failed")

    def _turn_away(self, entry: Entry, error: ApiError, ending: str) -> None:
        self._actions += [Failed(entry.request.id, error), Ended(entry.conclude(ending))]

    def _end(self, entry: Entry, ending: str) -> None:
        self._withdraw(entry)
        self.dispatcher.close(entry)
        del self.entries[entry.request.id]
        self._actions.append(Ended(entry.conclude(ending)))

    def _withdraw(self, entry: Entry) -> None:
        """Cancel this attempt wherever it may still be."""
        cancel = Cancel(request_id=entry.request.id, attempt=entry.attempt)
        for worker in reversed(entry.runs_on):
            if worker.identity.id in self.workers:
                self._send(worker, Command(cancel=cancel))
        entry.runs_on.clear()
        entry.claim_prompt(None)
        entry.claim_decode(None)
        entry.holder = None

    def _configure(self, worker: WorkerRecord) -> None:
        self._send(worker, Command(configure=self.dispatcher.rules.for_workers))

    def _send(self, worker: WorkerRecord, command: Command) -> None:
        self._actions.append(Send(worker.identity.id, command))


def _unavailable(message: str) -> ApiError:
    return ApiError(message, status=503, code="unavailable")


def _step_costs(costs: Costs) -> StepCosts:
    return StepCosts(
        costs.step_s, costs.token_s, costs.sample_s, costs.context_s, costs.pair_s, costs.spread
    )
