"""One class on the router: how many of its requests are open, and those that wait for a worker."""

import math
from collections import Counter

from hotstage.core.fairness import Fairness
from hotstage.core.queue import FairQueue
from hotstage.core.step_time import StepCosts
from hotstage.core.ticket import Standing
from hotstage.router.admission import Gate
from hotstage.router.entry import Entry
from hotstage.router.ledger import Amount, Tally

RATE_MEMORY_S = 30.0
ASSUMED_USE, ASSUMED_S = 0.9, 3.0  # Before the queue is seen to move, as if seen for that long.
LIGHT_RATIO = 3
NEWCOMERS_SHARE = 1 / 8  # Of a class's places. A tenant that has this many leaves as many free.


class Backlog:
    def __init__(self, order: str) -> None:
        self.gate = Gate()
        self._fairness = Fairness()
        self.queue: FairQueue[Entry] = FairQueue(order, self._fairness)
        self.waiting = Tally()
        self.open_by_tenant: Counter[str] = Counter()  # By tenant.
        self._moved_at = self._moved_s = self._watched_s = 0.0
        self.open_requests = 0
        self._sum_of_squares = 0  # Of the tenants' open requests.

    def reorder(self, order: str) -> None:
        earlier, self.queue = self.queue, FairQueue(order, self._fairness)
        for entry in earlier:
            self.queue.add(entry)

    def has_place(self, tenant: str, places: int) -> bool:
        kept = int(NEWCOMERS_SHARE * places)
        is_heavy = self.open_by_tenant[tenant] >= kept
        return self.open_requests < (places - kept if is_heavy else places)

    def is_light(self, tenant: str) -> bool:
        """Whether the tenant of a typical open request has several times as many as this one."""
        own = self.open_by_tenant[tenant] + 1
        return 0 < LIGHT_RATIO * own * self.open_requests <= self._sum_of_squares

    def open(self, entry: Entry) -> None:
        if entry.request.tenant not in self.open_by_tenant:
            entry.group = entry.group._replace(tenant=None, weight=1.0)
        self._count(entry.request.tenant, 1)

    def close(self, entry: Entry) -> None:
        if entry in self.queue:
            self._leave(entry)
        self._count(entry.request.tenant, -1)

    def hold(self, entry: Entry, now: float) -> None:
        if not self.queue:
            self._moved_at = now
        self.queue.add(entry)
        self.waiting.put(entry.request.id, entry.group, _whole(entry))

    def wait_s(self, ahead: Amount, costs: StepCosts, workers: int) -> float:
        """How long this much of the queue takes to move, at the rate that it has lately."""
        # More urgent classes take what they need, so the rate is only known by watching.
        rate = (self._moved_s + ASSUMED_S * ASSUMED_USE * workers) / (self._watched_s + ASSUMED_S)
        return _work_s(ahead, costs) / min(rate, workers)

    def first(self, costs: StepCosts, now: float) -> Entry:
        return self.queue.heads(now, lambda e: standing(e, costs, now) is Standing.OVERDUE)[0]

    def release(self, entry: Entry, costs: StepCosts, now: float) -> None:
        self._leave(entry)
        if (elapsed_s := now - self._moved_at) > 0:
            kept = math.exp(-elapsed_s / RATE_MEMORY_S)
            self._moved_s = kept * self._moved_s + _work_s(_whole(entry), costs)
            self._watched_s = kept * self._watched_s + elapsed_s
            self._moved_at = now
        self._fairness.charge(entry.ticket.tenant, entry.ticket.size, entry.ticket.weight)

    def _count(self, tenant: str, change: int) -> None:
        before = self.open_by_tenant.pop(tenant, 0)
        if after := before + change:
            self.open_by_tenant[tenant] = after
        self.open_requests += change
        self._sum_of_squares += after**2 - before**2

    def _leave(self, entry: Entry) -> None:
        self.queue.remove(entry)
        self.waiting.drop(entry.request.id)


def standing(entry: Entry, costs: StepCosts, now: float) -> Standing:
    work_s = costs.step_s + entry.prompt_amount().prompts_s(costs)
    return entry.ticket.standing(now, work_s, costs.shortest_s)


def _whole(entry: Entry) -> Amount:
    """Its prompt and every step of its answer."""
    whole, answer = entry.prompt_amount(), entry.decode_amount()
    whole.tokens += answer.tokens
    whole.context += answer.tokens * answer.context
    return whole


def _work_s(whole: Amount, costs: StepCosts) -> float:
    return whole.prompts_s(costs) + whole.context * costs.context_s
