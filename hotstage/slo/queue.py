"""One class's queue, on the router or on a worker.

The least served tenant goes first. Among its requests: one that has been passed over too long,
then those that can still meet their targets, in the class's order, and then the overdue.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from hotstage.slo.deadlines import Deadlines
from hotstage.slo.fairness import Fairness


class HasDeadlines(Protocol):
    deadlines: Deadlines


Item = TypeVar("Item", bound=HasDeadlines)
Slot = tuple[float, int, Item]  # The number breaks ties, by arrival.


@dataclass(slots=True)
class _Line(Generic[Item]):
    """One tenant's requests, sorted twice."""

    hopeful: list[Slot[Item]] = field(default_factory=list)
    by_patience: list[Slot[Item]] = field(default_factory=list)


class FairQueue(Generic[Item]):
    def __init__(self, order: str, fairness: Fairness) -> None:
        self._order = order
        self._fairness = fairness
        self._lines: dict[str, _Line[Item]] = {}
        self._slots: dict[Item, tuple[Slot[Item], Slot[Item]]] = {}
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._slots)

    def __iter__(self) -> Iterator[Item]:
        return iter(self._slots)

    def __contains__(self, item: Item) -> bool:
        return item in self._slots

    def add(self, item: Item) -> None:
        deadlines, number = item.deadlines, next(self._numbers)
        in_order = (deadlines.place_in(self._order), number, item)
        by_patience = (deadlines.passed_over_at(self._order), number, item)
        self._slots[item] = in_order, by_patience
        line = self._lines.setdefault(deadlines.tenant, _Line())
        bisect.insort(line.hopeful, in_order)
        bisect.insort(line.by_patience, by_patience)

    def remove(self, item: Item) -> None:
        line = self._lines[item.deadlines.tenant]
        for slots, slot in zip(
            (line.hopeful, line.by_patience), self._slots.pop(item), strict=True
        ):
            index = bisect.bisect_left(slots, slot)
            if slots[index : index + 1] == [slot]:
                del slots[index]
        if not line.by_patience:
            del self._lines[item.deadlines.tenant]

    def heads(self, now: float, is_overdue: Callable[[Item], bool]) -> list[Item]:
        """Whose turn it is. One that has been passed over is followed by the first timely one."""
        if not self._lines:
            return []
        ranks = {tenant: self._fairness.rank(tenant) for tenant in self._lines}
        best = min(ranks.values())
        tied = [self._lines[tenant] for tenant, rank in ranks.items() if rank == best]
        passed_over_at, _, longest_waiting = min(line.by_patience[0] for line in tied)
        while hopeful := [line.hopeful for line in tied if line.hopeful]:
            slots = min(hopeful, key=lambda slots: slots[0])
            if is_overdue(timely := slots[0][2]):
                del slots[0]
            elif passed_over_at <= now:
                return [longest_waiting, timely]
            else:
                return [timely]
        return [longest_waiting]
