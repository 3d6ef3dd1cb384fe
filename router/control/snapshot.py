"""A copy of the core's state at one moment: all that /status, /metrics and the admin API read."""

import copy
from typing import NamedTuple

from hotstage.protos.worker_pb2 import Activity, Identity, Load
from hotstage.router.control.core import RouterCore
from hotstage.router.control.handshakes import explain
from hotstage.router.scheduling.ledger import PullTotals, WorkerRecord
from hotstage.slo.step_time import StepCosts


class WorkerSnapshot(NamedTuple):
    identity: Identity
    load: Load
    costs: StepCosts
    activity: Activity
    history: list[tuple[float, Activity]]  # Its activity at each recent tick.
    pulls: dict[str, PullTotals]  # By the producer's id.


class ClassSnapshot(NamedTuple):
    open: int
    waiting: int  # At the router.
    prefilling: int
    paused: bool


class Snapshot:
    """A read-only view of the cluster. It shares with the core only values that never change."""

    def __init__(self, core: RouterCore, now: float) -> None:
        dispatcher = core.dispatcher
        self.taken_at = now
        self.policy = core.rules.policy
        self.weights = core.weights
        self.workers = {name: _of_worker(worker) for name, worker in core.workers.items()}
        self.refused = dict(core.refused)
        self.starting = dict(core.starts.under_way)
        self.loaded = frozenset(core.loaded)
        self.unusable_pairs = {  # The reason, by the ids of consumer and producer.
            (consumer_id, producer_id): explain(handshake)
            for consumer_id, consumer in core.loaded.items()
            for producer_id, handshake in consumer.failed_handshakes.items()
        }
        self.classes = {name: _of_class(core, name) for name in dispatcher.classes}
        self.demand = dict(dispatcher.demand.workers)
        self.costs = {role: worker.costs for role, worker in dispatcher.typical.items()}
        routes = [route.name for route in self.policy.all_routes()]
        self.typical_output_tokens = {route: dispatcher.lengths.typical(route) for route in routes}
        self.unreachable = dispatcher.unreachable.copy()
        self.transfers = core.transfers.copy()
        self.transfer_bytes = core.transfer_bytes.copy()
        self.failure_counts = copy.deepcopy(core.failure_counts)

    def pool(self, role: str) -> list[WorkerSnapshot]:
        return [worker for worker in self.workers.values() if worker.identity.role == role]


def _of_worker(worker: WorkerRecord) -> WorkerSnapshot:
    history, pulls = list(worker.history), dict(worker.pulls)
    return WorkerSnapshot(
        worker.identity, worker.load, worker.costs, worker.activity, history, pulls
    )


def _of_class(core: RouterCore, name: str) -> ClassSnapshot:
    state = core.dispatcher.classes[name]
    prompts = sum(worker.prompts.of_class(name).requests for worker in core.workers.values())
    waiting = len(state.backlog.queue)
    return ClassSnapshot(state.open.total, waiting, round(prompts), name in core.paused)
