"""Fleet sizes, the traffic, and the latencies that each fleet would give."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from hotstage.config.policy.types import Slo
from hotstage.tools.load.calls import Reply
from hotstage.tools.plan.fleet import POOL_NAMES, Demand, Layout
from hotstage.tools.plan.result import PlanResult
from hotstage.tools.plan.search import Found
from hotstage.tools.report.document import Block
from hotstage.tools.report.plots import TARGET_LINE, draw

COLORS = {layout: f"C{index}" for index, layout in enumerate(POOL_NAMES)}
RATE_BINS = 60
RANKS = np.linspace(0, 99.5, 200)


def plots_of(result: PlanResult, demand: Demand, found: dict[Layout, Found]) -> list[Block]:
    targets = {route: Slo(**stated) for route, stated in result.targets.items()}

    def first_token(reply: Reply) -> tuple[float, float]:
        return reply.ttft_s, targets[reply.call.route].first_token_s(reply.prompt_tokens)

    def later_token(reply: Reply) -> tuple[float, float]:
        return reply.tpot_s, targets[reply.call.route].tpot_s

    return [
        draw(partial(_sizes, result), partial(_arrivals, demand)),
        draw(
            partial(_against_target, found, "First token", first_token),
            partial(_against_target, found, "Each later token", later_token),
        ),
    ]


def _sizes(result: PlanResult, axes: Axes) -> None:
    layouts = [answer.layout for answer in result.answers]
    colors = [COLORS[layout] for layout in layouts]
    axes.bar_label(axes.bar(layouts, [answer.gpus for answer in result.answers], 0.6, color=colors))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(title=f"The fleet, in {result.profile.devices}", xlim=(-1, len(layouts)))


def _arrivals(demand: Demand, axes: Axes) -> None:
    times = [call.at_s for call in demand.calls]
    counts, edges = np.histogram(times, RATE_BINS, (0, demand.seconds))
    axes.stairs(counts * RATE_BINS / demand.seconds, edges / 60, fill=True, color="#8c959f")
    axes.set(title="Requests a second", xlabel="Minutes")


def _against_target(
    found: dict[Layout, Found],
    title: str,
    time_and_target: Callable[[Reply], tuple[float, float]],
    axes: Axes,
) -> None:
    for layout, one in found.items():
        pairs = (time_and_target(reply) for reply in one.outcome.replies if reply.is_served)
        if used := [seconds / target_s for seconds, target_s in pairs if target_s < math.inf]:
            axes.plot(np.percentile(used, RANKS), RANKS, color=COLORS[layout], label=layout)
    axes.axvline(1, label="target", **TARGET_LINE)
    axes.set(title=title, xlabel="Of its target", ylabel="Served requests within that")
    axes.set_xlim(0, min(axes.get_xlim()[1], 3))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter())
    axes.legend(fontsize=8)
