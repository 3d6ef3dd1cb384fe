"""The router's logic: `handle(event, now)` returns actions, and does no I/O.

It keeps track of the workers, and admits requests. From there on they are in `attempts.py`.
A worker is first starting (`starts.py`), then meets its peers (`meetings.py`), and then serves.
"""

from collections import Counter

from hotstage.config.policy.types import Placement, Policy
from hotstage.protos.worker_pb2 import Command, Costs, Identity, Report
from hotstage.router.control import errors
from hotstage.router.control.attempts import Attempts
from hotstage.router.control.events import (
    Abandoned,
    Action,
    Drained,
    Ended,
    Event,
    Failed,
    Paused,
    PolicyEdited,
    Reported,
    Submitted,
    Ticked,
    WorkerLost,
    WorkerStarting,
)
from hotstage.router.control.failure_counts import FailureCounts, Loss
from hotstage.router.control.handshakes import Meetings
from hotstage.router.control.outbox import Outbox
from hotstage.router.control.starts import Starts
from hotstage.router.errors import ApiError
from hotstage.router.scheduling.demand import Demand
from hotstage.router.scheduling.dispatcher import Dispatcher
from hotstage.router.scheduling.ledger import WorkerRecord
from hotstage.router.scheduling.request import Request
from hotstage.router.scheduling.request_state import RequestState
from hotstage.slo.step_time import StepCosts


class RouterCore:
    def __init__(self, policy: Policy, placement: Placement, weights: str | None = None) -> None:
        self.weights = weights  # The model's identity. If none is given, the first worker's.
        self.refused: dict[str, str] = {}  # The weights of each worker that has others.
        self.workers: dict[str, WorkerRecord] = {}  # Those that serve.
        self.loaded: dict[str, WorkerRecord] = {}  # Those, and the ones still meeting their peers.
        self.starts = Starts()
        self.dispatcher = Dispatcher(policy, placement, self.workers)
        self.transfers: Counter[str] = Counter()  # By transport.
        self.transfer_bytes: Counter[str] = Counter()
        self.failure_counts = FailureCounts()
        self.demand = Demand()
        self._outbox = Outbox(self.loaded)
        self._meetings = Meetings(self.loaded, self._outbox)
        self._attempts = Attempts(
            self.workers, self.dispatcher, self.demand, self.failure_counts, self._outbox
        )

    def handle(self, event: Event, now: float) -> list[Action]:
        match event:
            case Reported(worker_id, report):
                self._read(worker_id, report, now)
            case Submitted(request):
                self._submit(request, now)
            case Abandoned(request_id):
                if state := self.entries.get(request_id):
                    self._attempts.end(state, "cancelled")
            case WorkerStarting(identity):
                self.starts.begin(identity, now)
            case WorkerLost(worker_id):
                self._unlink(worker_id, now)
            case PolicyEdited(policy):
                self.dispatcher.follow(policy)
                for worker in self.workers.values():
                    self._configure(worker)
            case Drained(worker_id, is_draining):
                self._outbox.send(self.workers[worker_id], Command(drain=is_draining))
            case Paused(classes):
                self.dispatcher.paused = classes
            case Ticked():
                self._tick(now)
        for state, path in self.dispatcher.releases(now):
            self._attempts.start(state, path, now)
        return self._outbox.take()

    @property
    def entries(self) -> dict[str, RequestState]:
        """The open requests, by id."""
        return self._attempts.entries

    @property
    def outage(self) -> str | None:
        """Why no request can be served just now. It may still be taken, to wait for a worker."""
        if self.dispatcher.can_serve:
            return None
        return "Every worker is draining" if self.workers else self.starts.outage

    def pool(self, role: str) -> list[WorkerRecord]:
        return [worker for worker in self.workers.values() if worker.identity.role == role]

    def _tick(self, now: float) -> None:
        self._meetings.retry(now)
        self._join_the_ready(now)
        if not (self.workers or self._awaits_a_worker(now)):
            for state in list(self.entries.values()):
                self._attempts.fail(state, errors.unavailable(self.starts.outage))
        self.demand.update(list(self.workers.values()), self.dispatcher.rules, now)
        for worker in self.workers.values():
            worker.note_time(now)
            self._outbox.send(worker, Command(demand=self.demand.workers[worker.identity.role]))

    def _awaits_a_worker(self, now: float) -> bool:
        return not self.workers and now < self.starts.give_up_at

    def _submit(self, request: Request, now: float) -> None:
        state = self.dispatcher.enter(request)
        if (outage := self.outage) and not self._awaits_a_worker(now):
            self._turn_away(state, errors.unavailable(outage), "failed")
        else:
            self._admit(state, now)
        self.demand.note_arrival(state, is_taken=request.id in self.entries)

    def _admit(self, state: RequestState, now: float) -> None:
        request = state.request
        verdict = self.dispatcher.admit(state, now, self.entries.get(request.first_id))
        if verdict.refusal:
            self._turn_away(state, errors.overloaded(request.route, verdict.refusal), "refused")
        else:
            self._attempts.open(state, verdict.path, now)

    def _turn_away(self, state: RequestState, error: ApiError, ending: str) -> None:
        self._outbox.add(Failed(state.request.id, error))
        self._outbox.add(Ended(state.conclude(ending)))

    def _read(self, worker_id: str, report: Report, now: float) -> None:
        if report.HasField("identity"):
            self._check_weights(report.identity, now)
        if worker_id in self.refused:
            return
        if report.HasField("identity"):
            costs = _step_costs(report.costs)
            self.loaded[worker_id] = WorkerRecord(report.identity, report.load, costs)
            self.starts.begin(report.identity, now)
        worker = self.loaded[worker_id]
        was_draining, worker.load = worker.load.draining, report.load
        if worker.load.draining != was_draining:
            self._note_workers_changed()
        if report.HasField("costs"):
            worker.costs = _step_costs(report.costs)
        if report.HasField("activity"):
            worker.activity = report.activity
        for commit in report.commits:
            self.transfers[commit.transport] += 1
            self.transfer_bytes[commit.transport] += commit.size_bytes
            self.failure_counts.fallbacks += commit.is_fallback
        self._attempts.read(report, worker, now)
        if report.meetings or report.HasField("identity"):
            self._read_meetings(worker, report, now)

    def _check_weights(self, identity: Identity, now: float) -> None:
        self.weights = self.weights or identity.weights or None
        if identity.weights and identity.weights != self.weights:
            self.refused[identity.id] = identity.weights
            self.starts.begin(identity, now)
            self.starts.fail(identity.id, now)
            self._outbox.warn(
                f"{identity.id} on {identity.host} is not used: its weights are "
                f"{identity.weights}, and the model's are {self.weights}. Give every host the "
                "same files, and restart that worker."
            )

    def _read_meetings(self, worker: WorkerRecord, report: Report, now: float) -> None:
        for meeting in report.meetings:
            self._meetings.note(worker, meeting)
        if report.HasField("identity"):
            self._meetings.introduce(worker, now)
        self._join_the_ready(now)

    def _join_the_ready(self, now: float) -> None:
        if ready := self._meetings.take_ready(now):
            for worker in ready:
                self.workers[worker.identity.id] = worker
                self.starts.succeed(worker.identity.id)
                self._configure(worker)
            self._note_workers_changed()
            self._attempts.place_stranded(now)

    def _unlink(self, worker_id: str, now: float) -> None:
        if self.refused.pop(worker_id, None):
            return
        self.loaded.pop(worker_id, None)
        self._meetings.forget(worker_id)
        if worker_id in self.workers:
            self._lose(self.workers.pop(worker_id), now)
        else:
            self.starts.fail(worker_id, now)
            self._outbox.warn(f"{worker_id} stopped before it could serve. Its log says why.")
        self._join_the_ready(now)

    def _lose(self, worker: WorkerRecord, now: float) -> None:
        worker_id, rules = worker.identity.id, self.dispatcher.rules
        for other in self.workers.values():
            other.sources.pop(worker_id, None)
        self.dispatcher.note_workers_changed()
        if not self.workers:
            self.starts.note_last_worker_lost(now)

        bereft = [state for state in self.entries.values() if worker in state.runs_on]
        if bereft or not worker.load.draining:
            recompute_s = sum(worker.costs.chunk_s(0, state.length) for state in bereft)
            self.failure_counts.note(Loss(worker_id, len(bereft), recompute_s))
            self._outbox.warn(f"Lost {worker_id}; requests to move: {len(bereft)}")
        for state in sorted(bereft, key=lambda state: rules.rank(state.route.traffic_class)):
            self._attempts.recover(state, worker, now)
        self._attempts.review_moves()

    def _note_workers_changed(self) -> None:
        self.dispatcher.note_workers_changed()
        self._attempts.review_moves()

    def _configure(self, worker: WorkerRecord) -> None:
        self._outbox.send(worker, Command(configure=self.dispatcher.rules.for_workers))


def _step_costs(costs: Costs) -> StepCosts:
    return StepCosts(
        costs.step_s, costs.token_s, costs.sample_s, costs.context_s, costs.pair_s, costs.spread
    )
