"""The changes to a policy file that follow from a curve.

They are single keys to set in a route or a class, never a whole one: a sweep does not know all that
the file says of a route, such as its `match`.
"""

import math

from hotstage.config.policy.types import BATCH, Route, Slo
from hotstage.tools.load.figures import peak_resident
from hotstage.tools.report.targets import TARGETS, at_least, typed
from hotstage.tools.sweep.analysis import HEADROOM, is_conclusive
from hotstage.tools.sweep.result import Axis, Curve, Point


def policy_lines(curve: Curve, axis: Axis, route: Route, routes: list[Route]) -> list[str]:
    """Keys to set in the route, or in its class. Points with too few requests support none."""
    verdict = curve.verdict

    def conclusive(load: float | None) -> Point | None:
        point = curve.at(load)
        return point if point and is_conclusive(point, route.slo) else None

    last_good, broken = conclusive(verdict.highest_good), conclusive(verdict.broke_at)
    if broken and not verdict.highest_good:
        return _reachable_targets(route.slo, conclusive(verdict.knee) or broken)
    if not (broken and last_good) or route.traffic_class == BATCH:  # Batch work is meant to wait.
        return []

    # A class's keys would also bind its other routes, whose traffic was not measured.
    is_class_route = route.name == route.traffic_class
    if is_class_route and sum(other.traffic_class == route.name for other in routes) > 1:
        return []

    lines = ["on_overload: refuse"] if route.on_overload == "queue" else []
    if is_class_route:
        if (knee := conclusive(verdict.knee)) and curve.decoders:
            size = math.ceil(_most_open(knee, axis) / curve.decoders)
            lines += ["batching:", f"  max_batch_size: {size}  # the knee, on each worker"]
        lines.append(f"max_requests: {_most_open(last_good, axis)}  # the next load missed")
    return lines


def _most_open(point: Point, axis: Axis) -> int:
    return int(point.load) if axis == "concurrency" else peak_resident(point.resident)


def _reachable_targets(slo: Slo, point: Point) -> list[str]:
    lines = []
    for name in TARGETS:
        target_s = getattr(slo, f"{name}_s")
        needed_s = (getattr(point, f"{name}_p95_s") or 0) / (1 - HEADROOM)
        if name == "ttft" and point.ttft_target_s:
            needed_s -= point.ttft_target_s - target_s  # What the prompts' length is allowed.
        if needed_s > target_s:
            lines.append(f"  {name}: {typed(at_least(target_s, needed_s))}")
    return ["slo:", *lines] if lines else []
