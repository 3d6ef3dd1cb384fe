"""Looks for the fleet of each layout that meets the targets with the fewest GPUs.

A fleet that falls short gives up early, so it is those that succeed that take time. The search
therefore settles on the busiest minute first, and starts from that answer for the whole demand.
In each, it grows an estimate until it succeeds, then shrinks one pool at a time, in every degree.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from hotstage.config.policy.types import BATCH
from hotstage.tools.load.traces import busiest
from hotstage.tools.plan.arithmetic import Duty, first_estimates
from hotstage.tools.plan.fleet import Demand, Fleet, FleetPool, Layout, Setup
from hotstage.tools.plan.replay import ReplayOutcome, replay

REHEARSAL_S = 60.0
REHEARSAL_CALLS = 200  # With fewer calls, the share of good ones would be down to chance.
GROWTH = 1.25
MAX_GROWTHS = 8
DUTIES: dict[Layout, tuple[Duty, ...]] = {
    "colocated": ("both",),
    "split": ("prompts", "answers"),
    "adaptive": ("prompts", "answers"),
}

Watcher = Callable[[Fleet, Demand, ReplayOutcome], None]


@dataclass(frozen=True, slots=True)
class Found:
    """A fleet, with what happened when the demand was replayed on it."""

    fleet: Fleet
    outcome: ReplayOutcome


def smallest_fleet(layout: Layout, demand: Demand, setup: Setup, watch: Watcher) -> Found | None:
    if layout == "siloed":
        return _smallest_silos(demand, setup, watch)
    choices = [first_estimates(duty, demand, setup) for duty in DUTIES[layout]]
    if not all(choices):
        return None
    degrees = [[pool.tensor_parallel for pool in pools] for pools in choices]
    fleet = Fleet(layout, tuple(pools[0] for pools in choices))
    if rehearsal := _busiest_part(demand):
        rehearsed = Descent(rehearsal, setup, degrees, watch).settle(fleet)
        fleet = rehearsed.fleet if rehearsed else fleet
    return Descent(demand, setup, degrees, watch).settle(fleet)


def silos(demand: Demand, setup: Setup) -> list[Demand]:
    """The demand in two parts, the second for the class `batch`. Or no part, if one is empty."""
    batch = {route.name for route in setup.policy.all_routes() if route.traffic_class == BATCH}
    parts = [
        replace(demand, calls=[c for c in demand.calls if c.route not in batch], backlog=[]),
        replace(demand, calls=[c for c in demand.calls if c.route in batch]),
    ]
    return parts if all(part.calls or part.backlog for part in parts) else []


class Descent:
    """Finds the smallest fleet of one layout for one demand, by replaying candidates."""

    def __init__(
        self, demand: Demand, setup: Setup, degrees: list[list[int]], watch: Watcher
    ) -> None:
        self._demand, self._setup, self._degrees, self._watch = demand, setup, degrees, watch
        self._failed: set[Fleet] = set()

    def settle(self, estimate: Fleet) -> Found | None:
        found = self._grow(estimate)
        if found is None:
            return None
        for index, degrees in enumerate(self._degrees):
            for degree in degrees:
                found = self._shrink(found, index, degree)
        return found

    def _grow(self, fleet: Fleet) -> Found | None:
        for _ in range(MAX_GROWTHS):
            if found := self._try(fleet):
                return found
            pools = (replace(p, workers=math.ceil(p.workers * GROWTH)) for p in fleet.pools)
            fleet = replace(fleet, pools=tuple(pools))
        return None

    def _shrink(self, found: Found, index: int, degree: int) -> Found:
        """Looks for a pool of this degree with fewer GPUs, in doubling strides, then by halves."""
        too_few, enough = 0, math.ceil(found.fleet.pools[index].gpus / degree)
        stride = 1
        while enough - too_few > 1:
            workers = max(enough - stride, (too_few + enough) // 2)
            pools = list(found.fleet.pools)
            pools[index] = FleetPool(workers, degree)
            if smaller := self._try(replace(found.fleet, pools=tuple(pools))):
                found, enough, stride = smaller, workers, 2 * stride
            else:
                too_few = workers
        return found

    def _try(self, fleet: Fleet) -> Found | None:
        if fleet in self._failed:
            return None
        outcome = replay(fleet, self._demand, self._setup, gives_up=True)
        self._watch(fleet, self._demand, outcome)
        if outcome.shortfall:
            self._failed.add(fleet)
            return None
        return Found(fleet, outcome)


def _busiest_part(demand: Demand) -> Demand | None:
    seconds = max(REHEARSAL_S, demand.seconds * REHEARSAL_CALLS / max(len(demand.calls), 1))
    if seconds > demand.seconds / 3:
        return None
    backlog = demand.backlog[: round(len(demand.backlog) * seconds / demand.seconds)]
    return Demand(calls=busiest(demand.calls, seconds), backlog=backlog, seconds=seconds)


def _smallest_silos(demand: Demand, setup: Setup, watch: Watcher) -> Found | None:
    first, second = (smallest_fleet("colocated", s, setup, watch) for s in silos(demand, setup))
    return side_by_side(first, second) if first and second else None


def side_by_side(interactive: Found, batch: Found) -> Found:
    first, second = interactive.outcome, batch.outcome
    outcome = ReplayOutcome(
        replies=first.replies + second.replies,
        backlog_done=second.backlog_done,
        preemptions=first.preemptions + second.preemptions,
    )
    return Found(Fleet("siloed", interactive.fleet.pools + batch.fleet.pools), outcome)
