"""One class on the router: how many of its requests are open, and those that wait for a worker."""

from collections import Counter

from hotstage.core.fairness import Fairness
from hotstage.core.queue import FairQueue
from hotstage.core.step_time import StepCosts
from hotstage.core.ticket import Standing
from hotstage.router.admission import Gate
from hotstage.router.entry import Entry
from hotstage.router.forecast import ahead_of, prompt_s
from hotstage.router.ledger import Amount, Tally
from hotstage.router.rules import Rules

NEWCOMERS_SHARE = 1 / 8  # Of a class's places. A tenant that has this many leaves as many free.


class Backlog:
    def __init__(self, order: str) -> None:
        self.gate = Gate()
        self._fairness = Fairness()
        self.queue: FairQueue[Entry] = FairQueue(order, self._fairness)
        self._waiting = Tally()
        self._open: Counter[str] = Counter()  # By tenant.
        self.open_requests = 0

    def reorder(self, order: str) -> None:
        earlier, self.queue = self.queue, FairQueue(order, self._fairness)
        for entry in earlier:
            self.queue.add(entry)

    def has_place(self, tenant: str, places: int) -> bool:
        kept = int(NEWCOMERS_SHARE * places)
        is_heavy = self._open[tenant] >= kept
        return self.open_requests < (places - kept if is_heavy else places)

    def open(self, entry: Entry) -> None:
        self._open[entry.request.tenant] += 1
        self.open_requests += 1

    def close(self, entry: Entry) -> None:
        if entry in self.queue:
            self._leave(entry)
        self.open_requests -= 1
        self._open[entry.request.tenant] -= 1
        if not self._open[entry.request.tenant]:
            del self._open[entry.request.tenant]

    def hold(self, entry: Entry) -> None:
        self.queue.add(entry)
        work = entry.prompt_amount()
        work.tokens += entry.expected_tokens
        self._waiting.put(entry.request.id, entry.group, work)

    def first(self, costs: StepCosts, now: float) -> Entry:
        return self.queue.first(now, lambda e: standing(e, costs, now) is Standing.OVERDUE)

    def release(self, entry: Entry) -> None:
        self._leave(entry)
        self._fairness.charge(entry.ticket.tenant, entry.ticket.size, entry.ticket.weight)

    def work_ahead_s(self, entry: Entry, costs: StepCosts, rules: Rules) -> float:
        """For one worker to get through."""
        ahead = Amount()
        for group, part in ahead_of(entry.group, self._waiting, rules).items():
            ahead.add(self._waiting.groups[group], part)
        return prompt_s(ahead, costs)

    def _leave(self, entry: Entry) -> None:
        self.queue.remove(entry)
        self._waiting.drop(entry.request.id)


def standing(entry: Entry, costs: StepCosts, now: float) -> Standing:
    work_s = costs.step_s + prompt_s(entry.prompt_amount(), costs)
    return entry.ticket.standing(now, work_s, costs.shortest_s)
