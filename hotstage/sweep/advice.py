"""The lines of a policy file that follow from a curve."""

import math
from dataclasses import replace

from hotstage.load.figures import peak_resident
from hotstage.policy.types import BATCH, INTERACTIVE, Route, Slo
from hotstage.report.targets import as_yaml, at_least
from hotstage.sweep.analysis import HEADROOM
from hotstage.sweep.result import Axis, Curve, Point


def policy_lines(curve: Curve, axis: Axis, route: Route) -> str:
    """The targets, loosened if no load met them, and limits if the sweep found where they lie."""
    verdict = curve.verdict
    slo = route.slo if verdict.highest_good else _reachable(route.slo, curve)
    is_class_route = route.name == route.traffic_class
    own_lines = [f"slo: {as_yaml(slo, overrides=not is_class_route)}"]
    if verdict.broke_at and route.on_overload != "demote":
        own_lines.append("on_overload: refuse")
    class_lines = []
    if (knee := curve.at(verdict.knee)) and curve.decoders:
        size = math.ceil(_most_open(knee, axis) / curve.decoders)
        class_lines.append(f"batching: {{max_batch_size: {size}}}  # the knee, on each worker")
    if verdict.broke_at and (last_good := curve.at(verdict.highest_good)):
        class_lines.append(
            f"max_requests: {_most_open(last_good, axis)}  # more missed the targets"
        )

    if is_class_route:
        return _nested(["classes:", f"  {route.name}:"], own_lines + class_lines)
    head = ["routes:", f"  - name: {route.name}"]
    routes = _nested(head, [f"class: {route.traffic_class}", *own_lines])
    if class_lines or route.traffic_class not in (INTERACTIVE, BATCH):
        return _nested(["classes:", f"  {route.traffic_class}:"], class_lines) + f"\n{routes}"
    return routes


def _nested(head: list[str], lines: list[str]) -> str:
    return "\n".join([*head, *(f"    {line}" for line in lines)])


def _most_open(point: Point, axis: Axis) -> int:
    return int(point.load) if axis == "concurrency" else peak_resident(point.resident)


def _reachable(slo: Slo, curve: Curve) -> Slo:
    point = curve.at(curve.verdict.knee) or curve.points[0]

    def loosened(target_s: float, measured_s: float | None) -> float:
        return at_least(target_s, (measured_s or 0) / (1 - HEADROOM))

    return replace(
        slo,
        ttft_s=loosened(slo.ttft_s, point.ttft_p95_s),
        tpot_s=loosened(slo.tpot_s, point.tpot_p95_s),
        max_gap_s=loosened(slo.max_gap_s, point.max_gap_p95_s),
        completion_s=loosened(slo.completion_s, point.completion_p95_s),
    )
