"""Plots of latency against throughput, and of throughput against load."""

import math
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from hotstage.config.policy.types import Slo
from hotstage.tools.report.document import Plot, duration
from hotstage.tools.report.plots import TARGET_LINE, draw
from hotstage.tools.sweep.result import Curve, SweepResult

THROUGHPUT = "output_tokens_per_s"


def plots_of(result: SweepResult, slo: Slo) -> list[Plot]:
    curves, axis = result.curves, result.method.axis
    first_token = partial(_first_token, curves, slo)
    per_token = partial(_hockey_stick, curves, "tpot_p95_s", "Each later token, p95", slo.tpot_s)
    throughput = partial(_by_load, curves, axis, THROUGHPUT, "Output tokens a second")
    goodput = partial(_by_load, curves, axis, "goodput_per_s", "Good requests a second")
    return [draw(first_token, per_token), draw(throughput, goodput)]


def _first_token(curves: list[Curve], slo: Slo, axes: Axes) -> None:
    """Plots first tokens. A target that grows with the prompt is drawn point by point."""
    fixed_s = math.inf if slo.ttft_per_1k_tokens_s else slo.ttft_s
    if slo.ttft_per_1k_tokens_s:
        points = (point for curve in curves for point in curve.points)
        targets = sorted(
            (p.output_tokens_per_s, p.ttft_target_s) for p in points if p.ttft_target_s
        )
        rates, targets_s = [rate for rate, _ in targets], [seconds for _, seconds in targets]
        axes.plot(rates, targets_s, marker="_", label="target for these prompts", **TARGET_LINE)
    _hockey_stick(curves, "ttft_p95_s", "First token, p95", fixed_s, axes)


def _hockey_stick(curves: list[Curve], field: str, title: str, target_s: float, axes: Axes) -> None:
    for index, curve in enumerate(curves):
        _trace(axes, curve, index, THROUGHPUT, field)
        for point in curve.points:
            if seconds := getattr(point, field):
                place = (point.output_tokens_per_s, seconds)
                axes.annotate(f"{point.load:g}", place, (-8, 8), textcoords="offset points", size=8)
    if target_s < math.inf:
        axes.axhline(target_s, label=f"target, {duration(target_s)}", **TARGET_LINE)
    axes.set(title=title, xlabel="Output tokens a second", yscale="log")
    axes.set_xlim(left=0)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: duration(seconds)))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.legend(fontsize=8)


def _by_load(curves: list[Curve], axis: str, field: str, title: str, axes: Axes) -> None:
    for index, curve in enumerate(curves):
        _trace(axes, curve, index, "load", field)
    axes.set(title=title, xlabel="Concurrency" if axis == "concurrency" else "Requests a second")
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.legend(fontsize=8)


def _trace(axes: Axes, curve: Curve, index: int, x_field: str, y_field: str) -> None:
    loads = [point.load for point in curve.points]
    xs = np.array([getattr(point, x_field) for point in curve.points], float)
    ys = np.array([getattr(point, y_field) for point in curve.points], float)  # None leaves a gap.
    color = f"C{index}"
    axes.plot(xs, ys, "o-", color=color, markersize=4, label=curve.url)
    marks = {"knee": (curve.verdict.knee, "o"), "recommended": (curve.verdict.recommended, "*")}
    for name, (load, marker) in marks.items():
        if load is not None:
            x, y = np.interp(load, loads, xs), np.interp(load, loads, ys)
            label, fill = f"{name}: {load:g}", "none" if name == "knee" else "gold"
            axes.plot(x, y, marker, color=color, markersize=14, markerfacecolor=fill, label=label)
