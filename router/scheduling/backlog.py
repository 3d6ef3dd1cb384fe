"""One class's requests that wait at the router for a worker, and how fast they move."""

import math

from hotstage.router.scheduling.ledger import Amount, Tally
from hotstage.router.scheduling.request_state import RequestState
from hotstage.slo.deadlines import Urgency
from hotstage.slo.fairness import Fairness
from hotstage.slo.queue import FairQueue
from hotstage.slo.step_time import StepCosts

RATE_MEMORY_S = 30.0
# Until the queue has been seen to move, it counts as having had this much of every worker's time,
ASSUMED_USE = 0.9
ASSUMED_S = 3.0  # for this long.


class Backlog:
    def __init__(self, order: str) -> None:
        self.fairness = Fairness()
        self.queue: FairQueue[RequestState] = FairQueue(order, self.fairness)
        self.waiting = Tally()
        self._moved_at = 0.0
        self._moved_s = 0.0  # Work released lately,
        self._watched_s = 0.0  # in this much time with a queue.

    def reorder(self, order: str) -> None:
        earlier, self.queue = self.queue, FairQueue(order, self.fairness)
        for state in earlier:
            self.queue.add(state)

    def hold(self, state: RequestState, now: float) -> None:
        if not self.queue:
            self._moved_at = now
        self.queue.add(state)
        self.waiting.put(state.request.id, state.group, _whole(state))

    def wait_s(self, ahead: Amount, costs: StepCosts, workers: int) -> float:
        """How long this much of the queue takes to move, at the rate that it has lately."""
        # More urgent classes take what they need, so the rate is only known by watching.
        rate = (self._moved_s + ASSUMED_S * ASSUMED_USE * workers) / (self._watched_s + ASSUMED_S)
        return _work_s(ahead, costs) / min(rate, workers)

    def first(self, costs: StepCosts, now: float) -> RequestState:
        return self.queue.heads(now, lambda e: urgency(e, costs, now) is Urgency.OVERDUE)[0]

    def release(self, state: RequestState, costs: StepCosts, now: float) -> None:
        self.drop(state)
        if (elapsed_s := now - self._moved_at) > 0:
            kept = math.exp(-elapsed_s / RATE_MEMORY_S)
            self._moved_s = kept * self._moved_s + _work_s(_whole(state), costs)
            self._watched_s = kept * self._watched_s + elapsed_s
            self._moved_at = now
        self.fairness.charge(state.deadlines.tenant, state.deadlines.size, state.deadlines.weight)

    def drop(self, state: RequestState) -> None:
        if state in self.queue:
            self.queue.remove(state)
            self.waiting.drop(state.request.id)


def urgency(state: RequestState, costs: StepCosts, now: float) -> Urgency:
    return state.deadlines.urgency(now, state.first_token_alone_s(costs), costs.shortest_s)


def _whole(state: RequestState) -> Amount:
    """Its prompt and every step of its answer."""
    whole, answer = state.prompt_amount(), state.decode_amount()
    whole.tokens += answer.tokens
    whole.context += answer.tokens * answer.context
    return whole


def _work_s(whole: Amount, costs: StepCosts) -> float:
    return whole.prompts_s(costs) + whole.context * costs.context_s
