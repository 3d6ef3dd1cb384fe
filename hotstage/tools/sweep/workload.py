"""The calls that a sweep sends, at whatever load."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

from hotstage.config.policy.types import BATCH, INTERACTIVE, Policy
from hotstage.errors import SetupError
from hotstage.tools.load.calls import Call
from hotstage.tools.load.mixes import MIXES, SUMMARIES
from hotstage.tools.load.prompts import read_prompts
from hotstage.tools.load.traces import read_trace, span_s, starting_at_zero, with_lengths_scaled
from hotstage.tools.sweep.options import SweepOptions


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    name: str
    calls: list[Call]
    backlog: list[Call]
    has_own_times: bool

    def arrivals(self, rate: float, phases_s: list[float]) -> list[Call]:
        """The calls at this rate. A trace is stretched to it, and others arrive at random."""
        if self.has_own_times:
            return self._stretched(rate, sum(phases_s))
        rng = random.Random(0)
        times: list[float] = []
        # Each phase gets its exact number, so that a short one is not off the rate by chance.
        for start, end in itertools.pairwise([0, *itertools.accumulate(phases_s)]):
            times += sorted(rng.uniform(start, end) for _ in range(round(rate * (end - start))))
        return [replace(c, at_s=at_s) for c, at_s in zip(itertools.cycle(self.calls), times)]

    def _stretched(self, rate: float, seconds: float) -> list[Call]:
        looped = self._looped()
        calls = list(itertools.islice(looped, max(round(rate * seconds), 1)))
        next_at_s = next(call.at_s for call in looped if call.at_s > calls[-1].at_s)
        return [replace(call, at_s=call.at_s * seconds / next_at_s) for call in calls]

    def _looped(self) -> Iterator[Call]:
        lap_s = span_s(self.calls)
        for lap in itertools.count():
            yield from (replace(call, at_s=call.at_s + lap * lap_s) for call in self.calls)


def choose_workload(options: SweepOptions, policy: Policy) -> Workload:
    if sum(source is not None for source in (options.mix, options.prompts, options.trace)) > 1:
        raise SetupError("Give only one of --mix, --prompts and --trace.")
    if options.trace:
        name, calls = f"the trace {options.trace.name}", read_trace(options.trace, policy)
        calls = _of_route(calls, options.route)
    elif options.prompts:
        name, calls = f"the prompts in {options.prompts.name}", read_prompts(options.prompts)
    else:
        mix = options.mix or "chat"
        name, calls = f"the {mix} mix", MIXES[mix].sample()
    if options.scale_lengths != 1:
        name += f", at {options.scale_lengths:g} times its lengths"
    return Workload(
        name=name,
        calls=_prepared(calls, options.route, options.scale_lengths),
        backlog=_prepared(SUMMARIES.sample(), BATCH, options.scale_lengths),
        has_own_times=options.trace is not None and calls[-1].at_s > 0,
    )


def _of_route(calls: list[Call], route: str) -> list[Call]:
    """The calls of this route, from a request log; or all, from a trace that names no routes."""
    routes = {call.route for call in calls}
    if routes == {INTERACTIVE}:
        return calls
    if route not in routes:
        logged = ", ".join(sorted(routes))
        raise SetupError(f"The trace has no request of the route {route}. Give --route: {logged}.")
    return starting_at_zero([call for call in calls if call.route == route])


def _prepared(calls: list[Call], route: str, scale: float) -> list[Call]:
    return [replace(call, route=route) for call in with_lengths_scaled(calls, scale)]
