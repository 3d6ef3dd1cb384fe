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
class _TenantQueue(Generic[Item]):
    """One tenant's requests: in the class's order until overdue, and all by their timeouts."""

    not_overdue: list[Slot[Item]] = field(default_factory=list)
    by_timeout: list[Slot[Item]] = field(default_factory=list)


class FairQueue(Generic[Item]):
    """Waiting requests, kept sorted for each tenant so that finding the next is cheap."""

    def __init__(self, order: str, fairness: Fairness) -> None:
        self._order = order
        self._fairness = fairness
        self._tenants: dict[str, _TenantQueue[Item]] = {}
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
        by_timeout = (deadlines.passed_over_at(self._order), number, item)
        self._slots[item] = in_order, by_timeout
        queue = self._tenants.setdefault(deadlines.tenant, _TenantQueue())
        bisect.insort(queue.not_overdue, in_order)
        bisect.insort(queue.by_timeout, by_timeout)

    def remove(self, item: Item) -> None:
        queue = self._tenants[item.deadlines.tenant]
        for slots, slot in zip(
            (queue.not_overdue, queue.by_timeout), self._slots.pop(item), strict=True
        ):
            index = bisect.bisect_left(slots, slot)
            if slots[index : index + 1] == [slot]:
                del slots[index]
        if not queue.by_timeout:
            del self._tenants[item.deadlines.tenant]

    def heads(self, now: float, is_overdue: Callable[[Item], bool]) -> list[Item]:
        """Returns the request whose turn it is, or none if the queue is empty.

        If that one has been passed over too long, the first timely request follows it.
        A request that is found overdue loses its place in the order for good.
        """
        if not self._tenants:
            return []
        ranks = {tenant: self._fairness.rank(tenant) for tenant in self._tenants}
        best = min(ranks.values())
        tied = [self._tenants[tenant] for tenant, rank in ranks.items() if rank == best]
        passed_over_at, _, longest_waiting = min(queue.by_timeout[0] for queue in tied)
        while not_overdue := [queue.not_overdue for queue in tied if queue.not_overdue]:
            slots = min(not_overdue, key=lambda slots: slots[0])
            if is_overdue(timely := slots[0][2]):
                del slots[0]
            elif passed_over_at <= now:
                return [longest_waiting, timely]
            else:
                return [timely]
        return [longest_waiting]
