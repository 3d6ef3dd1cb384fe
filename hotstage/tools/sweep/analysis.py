"""Where a curve bends, where it misses its targets, and why."""

import math

from hotstage.config.policy.types import Slo
from hotstage.tools.load.figures import has_enough_samples, resident
from hotstage.tools.sweep.result import Axis, Cause, Point, Verdict

WORTHWHILE_GAIN = 1.2  # In throughput, for twice the requests open.
HEADROOM = 0.2
FULL_KV = 0.9
STEADY_WITHIN = 0.2


def find_knee(curve: list[tuple[float, float]]) -> int | None:
    """The index of the first (requests open, throughput) that no later one clearly beats."""
    for index, (requests, throughput) in enumerate(curve[:-1]):
        is_beaten = any(
            later > throughput * WORTHWHILE_GAIN ** max(math.log2(more / requests), 0.5)
            for more, later in curve[index + 1 :]
        )
        if not is_beaten:
            return index
    return None


def judge(points: list[Point], axis: Axis, slo: Slo) -> Verdict:
    points = [point for point in points if point.requests]
    working = [point for point in points if point.output_tokens_per_s > 0]
    index = find_knee([(_demand(point, axis), point.output_tokens_per_s) for point in working])
    knee = None if index is None else working[index].load

    highest_good = broken = None
    for point in points:
        if not meets(point, slo):
            broken = point
            break
        highest_good = point.load
    limit = highest_good and min(highest_good, knee or math.inf)
    is_sure = any(point.load == limit and is_conclusive(point, slo) for point in points)
    return Verdict(
        knee=knee,
        highest_good=highest_good,
        recommended=_with_headroom(limit, axis) if limit and is_sure else None,
        broke_at=broken.load if broken else None,
        broke_first=_cause(broken) if broken else None,
    )


def meets(point: Point, slo: Slo) -> bool:
    return 100 * (point.good_share or 0) >= slo.percentile - 1e-9


def is_conclusive(point: Point, slo: Slo) -> bool:
    """Whether enough requests ran to their end to tell if the route's percentile is met."""
    return has_enough_samples(point.requests - point.cut_off, slo.percentile)


def is_steady(point: Point) -> bool:
    """Whether Little's Law holds, which it does only while as many requests leave as arrive."""
    return abs(point.resident - point.resident_by_littles_law) <= STEADY_WITHIN * point.resident


def _demand(point: Point, axis: Axis) -> float:
    """How many requests would be open if none were refused."""
    if axis == "concurrency":
        return point.load
    return max(resident(point.load, point.completion_p50_s or 0), point.resident)


def _with_headroom(load: float, axis: Axis) -> float:
    load *= 1 - HEADROOM
    return max(math.floor(load), 1) if axis == "concurrency" else float(f"{load:.3g}")


def _cause(point: Point) -> Cause:
    waits = point.refused + point.missed.get("ttft", 0)
    slow_steps = max(point.missed.get(name, 0) for name in ("tpot", "max_gap", "completion"))
    if point.failed > max(waits, slow_steps):
        return "errors"
    if point.preemptions or (point.peak_kv_share or 0) >= FULL_KV:
        return "KV memory"
    has_company = point.resident > 1 or point.refused or point.backlog_tokens_per_s
    return "queueing" if waits >= slow_steps and has_company else "step time"
