"""Where a pool stands between latency and throughput: by its steps of late, and by its model."""

import math

from hotstage.protos.worker_pb2 import Activity
from hotstage.router import Json
from hotstage.router.scheduling.ledger import WorkerRecord
from hotstage.router.scheduling.rules import MAX_BATCH_SIZE, Rules
from hotstage.slo.step_time import StepCosts

BATCH_SIZES = [2**power for power in range(MAX_BATCH_SIZE.bit_length())]
REFERENCE_CONTEXT = 512  # For the knee, so that it moves with the workers and not with the traffic.


def knee(workers: list[WorkerRecord], rules: Rules) -> float:
    """The largest batch of answers that keeps the tightest per-token target, on average."""
    tpot_budget_s = min(route.slo.tpot_s for route in rules.policy.all_routes())
    return sum(_batch_within(tpot_budget_s, worker.costs) for worker in workers) / len(workers)


def operating_point(workers: list[WorkerRecord]) -> Json:
    """Over the last ten seconds or so. A step's figures are null if there was none."""
    steps, busy_s = _recent(workers, "steps"), _recent(workers, "busy_s")
    return {
        "busy": min(busy_s / len(workers), 1.0),
        "tokens_per_second": _recent(workers, "tokens"),
        "batch_size": _recent(workers, "sequences") / steps if steps else None,
        "step_s": busy_s / steps if steps else None,
        "predicted_step_s": _recent(workers, "predicted_s") / steps if steps else None,
    }


def frontier(workers: list[WorkerRecord]) -> list[Json]:
    """One worker's steps of decodes, at the context that the pool has had of late."""
    costs, sequences = workers[0].costs, _recent(workers, "sequences")
    context = _recent(workers, "context_tokens") / sequences if sequences else REFERENCE_CONTEXT
    times = {size: costs.step_s + size * costs.decode_s(round(context)) for size in BATCH_SIZES}
    return [{"batch_size": size, "step_s": step_s} for size, step_s in times.items()]


def _batch_within(tpot_budget_s: float, costs: StepCosts) -> float:
    limit_s = tpot_budget_s if tpot_budget_s < math.inf else costs.efficient_s
    size = (limit_s - costs.step_s) / max(costs.decode_s(REFERENCE_CONTEXT), 1e-9)
    return max(0.0, min(size, MAX_BATCH_SIZE))


def _recent(workers: list[WorkerRecord], total: str) -> float:
    """How fast that total of their `Activity` has grown, summed over them."""
    rate = 0.0
    for worker in workers:
        # Not from the first look, which may come before the worker has told its totals.
        looks: list[tuple[float, Activity]] = list(worker.history)[1:]
        if len(looks) > 1:
            (since, before), (until, after) = looks[0], looks[-1]
            rate += (getattr(after, total) - getattr(before, total)) / (until - since)
    return rate
