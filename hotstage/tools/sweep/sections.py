"""What a sweep's report says."""

import itertools
from collections.abc import Iterator

from hotstage.config.policy.types import Route, Slo
from hotstage.tools.report.document import Block, Code, Section, Table, duration, number, share
from hotstage.tools.report.targets import in_words
from hotstage.tools.sweep.advice import policy_lines
from hotstage.tools.sweep.analysis import HEADROOM, is_conclusive, is_steady
from hotstage.tools.sweep.baseline import Change
from hotstage.tools.sweep.plots import plots_of
from hotstage.tools.sweep.result import Axis, Cause, Curve, Point, SweepResult

LATE_GENERATOR_S = 0.05
CAUSES: dict[Cause, str] = {
    "queueing": "Requests waited too long for their first token, or were refused.",
    "step time": "The steps themselves were too slow for the targets.",
    "KV memory": "A worker's KV pool was full.",
    "errors": "Requests failed.",
}


def sections_of(
    result: SweepResult, route: Route, routes: list[Route], changes: list[Change]
) -> list[Section]:
    method, axis = result.method, result.method.axis
    backlog = f", beside {method.backlog} callers of batch work" if method.backlog else ""
    summary = (
        f"Sent {method.workload}{backlog}, measuring {result.seconds:g} s at each {axis}. "
        + in_words(route.name, route.slo)
    )
    sections = [Section("The load", [summary, *plots_of(result, route.slo)])]
    for curve, change in itertools.zip_longest(result.curves, changes):
        blocks: list[Block] = [
            _main_table(curve, axis),
            *_findings(curve, axis, route.slo),
            *(change.sentences if change else ()),
            *_cautions(curve),
            *_advice(curve, axis, route, routes),
        ]
        sections.append(Section(f"{curve.url} ({curve.model})", blocks))
        details: list[Block] = [_latency_table(curve, axis), _capacity_table(curve, axis)]
        sections.append(Section(f"Every figure for {curve.url}", details, is_detail=True))
    return sections


def _advice(curve: Curve, axis: Axis, route: Route, routes: list[Route]) -> list[Block]:
    lines = policy_lines(curve, axis, route, routes)
    if not lines:
        return ["These measurements support no change to the policy file."]
    place = "class" if route.name == route.traffic_class else "route"
    return [
        f"In the policy file, set these keys of the {place} {route.name}, and keep its others:",
        Code("\n".join(lines)),
    ]


def _findings(curve: Curve, axis: Axis, slo: Slo) -> Iterator[str]:
    verdict = curve.verdict
    broken = curve.at(verdict.broke_at)
    if knee := curve.at(verdict.knee):
        rate = number(knee.output_tokens_per_s)
        yield f"The knee is at {axis} {knee.load:g}, with {rate} tokens/s. More load gains little."
    else:
        yield "No knee was found: throughput had not levelled off. Sweep higher loads."
    if verdict.recommended:
        is_by_knee = verdict.knee and verdict.knee <= (verdict.highest_good or 0)
        limit = "the knee" if is_by_knee else "the highest load that met the targets"
        headroom = f"{HEADROOM:.0%} headroom below " if verdict.recommended != 1 else "it is "
        yield f"Recommended: {axis} {verdict.recommended:g} ({headroom}{limit})."
    elif verdict.highest_good or not (broken and is_conclusive(broken, slo)):
        yield "No load is recommended, as too few requests were measured. Give more --seconds."
    else:
        yield "No load is recommended, as the lightest missed the targets."
    if verdict.broke_first:
        cause = verdict.broke_first
        yield f"What broke first, at {axis} {verdict.broke_at:g}: {cause}. {CAUSES[cause]}"
    if unsteady := _loads([point for point in curve.points if not is_steady(point)]):
        yield (
            f"Little's Law does not hold at {unsteady}: a queue was growing, or the window was "
            "too short for these requests."
        )
    else:
        yield "Little's Law holds at every point: requests open = rate x time in the server."


def _cautions(curve: Curve) -> Iterator[str]:
    points = curve.points
    if any(point.too_few_samples for point in points):
        yield "* Too few samples for this percentile. Raise --seconds."
    if loads := _loads([point for point in points if point.cut_off or not point.requests]):
        yield (
            f"At {loads}, requests outlasted the measurement. They are judged as far as they got, "
            "so their times are lower bounds. Raise --seconds."
        )
    if loads := _loads([point for point in points if point.generator_delay_s > LATE_GENERATOR_S]):
        yield f"At {loads}, the load generator sent late, which counts. Give it a core of its own."
    if troubled := [point for point in points if point.error]:
        yield (
            f"At {_loads(troubled)}, requests were refused or failed: they are misses, and have no "
            f"latency. The first cause: {troubled[0].error}"
        )


def _loads(points: list[Point]) -> str:
    return ", ".join(f"{point.load:g}" for point in points)


def _main_table(curve: Curve, axis: Axis) -> Table:
    return _table(
        curve,
        axis,
        [
            {
                "tokens/s": number(point.output_tokens_per_s),
                "good/s": number(point.goodput_per_s),
                "good": share(point.good_share),
                "ttft p95": _percentile(point, "ttft_p95_s"),
                "its target": duration(point.ttft_target_s),
                "tpot p95": _percentile(point, "tpot_p95_s"),
                "slowdown": number(point.slowdown),
                "backlog tokens/s": number(point.backlog_tokens_per_s or None),
                "cost of 1M output tokens": number(point.cost_per_million_output_tokens),
            }
            for point in curve.points
        ],
    )


def _latency_table(curve: Curve, axis: Axis) -> Table:
    names = ("ttft_p50", "ttft_p95", "ttft_p99", "tpot_p50", "tpot_p95", "max_gap_p95")
    rows = [
        {
            name.replace("_p", " p"): _percentile(point, f"{name}_s")
            for name in (*names, "completion_p50", "completion_p95")
        }
        | {"worst gap": duration(point.worst_gap_s)}
        for point in curve.points
    ]
    return _table(curve, axis, rows)


def _capacity_table(curve: Curve, axis: Axis) -> Table:
    rows = [
        {
            "requests": str(point.requests),
            "refused": str(point.refused),
            "failed": str(point.failed),
            "requests/s": number(point.requests_per_s),
            "tokens/s, with prompts": number(point.tokens_per_s),
            "open": number(point.resident),
            "open by Little's Law": number(point.resident_by_littles_law),
            "peak KV use": share(point.peak_kv_share),
            "preemptions": number(point.preemptions),
            "cost of 1M, with prompts": number(point.cost_per_million_tokens),
        }
        for point in curve.points
    ]
    return _table(curve, axis, rows)


def _table(curve: Curve, axis: Axis, rows: list[dict[str, str]]) -> Table:
    loads = (f"{point.load:g}" for point in curve.points)
    return Table.of([{axis: load} | row for load, row in zip(loads, rows, strict=True)])


def _percentile(point: Point, name: str) -> str:
    seconds = getattr(point, name)
    return duration(seconds) + ("*" if seconds and name in point.too_few_samples else "")
