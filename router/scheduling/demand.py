"""How many workers of each role the traffic needs, in order to meet its targets.

Traffic with token targets needs the work that arrives in a second, refused or not, plus headroom.
Traffic with only a completion target needs its work spread over that time. It fills the headroom,
so it adds a worker only when its deadline calls for one.
"""

import math
from collections import defaultdict

from hotstage.config.policy.types import DECODE, PREFILL
from hotstage.kv_cache.spec import BLOCK_TOKENS
from hotstage.router.scheduling.ledger import Amount, Group, WorkerRecord
from hotstage.router.scheduling.request_state import RequestState
from hotstage.router.scheduling.rules import Rules
from hotstage.slo.deadlines import PRESSING_S

MEMORY_S = 45.0
# How busy a pool may be at its recent peak; it is then rounded up, which adds more headroom.
UTILISATION = 0.8


class Work:
    """By group. The context of answers is summed over all their steps."""

    def __init__(self) -> None:
        self.prompts: defaultdict[Group, Amount] = defaultdict(Amount)
        self.answers: defaultdict[Group, Amount] = defaultdict(Amount)

    def add(self, group: Group, prompt: Amount, answer: Amount, times: float) -> None:
        self.prompts[group].add(prompt, times)
        self.answers[group].add(answer, times)

    def worker_s(self, role: str, worker: WorkerRecord, rules: Rules) -> float:
        if role == PREFILL:
            fill_s = worker.costs.fill_s(rules.responsive_step_s)
            computing_s = sum(prompts.prompts_s(worker.costs) for prompts in self.prompts.values())
            return computing_s * fill_s / (fill_s - worker.costs.step_s)
        return sum(_decoding_s(*item, worker, rules) for item in self.answers.items())


class Demand:
    def __init__(self) -> None:
        self.workers = {PREFILL: 0.0, DECODE: 0.0}
        self._arrived = Work()  # Since the last update.
        self._owed = Work()  # In each second, to the open requests that can wait.
        self._debts: dict[RequestState, tuple[Group, Amount, Amount]] = {}
        self._busy = dict(self.workers)
        self._queued = 0.0
        self._updated_at: float | None = None

    def note_arrival(self, state: RequestState, *, is_taken: bool) -> None:
        if is_taken and not state.has_token_targets:
            self._debts[state] = debt = _work_of(state)
            self._owed.add(*debt, times=1 / _allowed_s(state))
        elif self._updated_at is not None:  # Or nobody is collecting the arrivals.
            self._arrived.add(*_work_of(state), times=1)

    def close(self, state: RequestState) -> None:
        if debt := self._debts.pop(state, None):
            self._owed.add(*debt, times=-1 / _allowed_s(state))
        if not self._debts:
            self._owed = Work()  # Rid of rounding errors.

    def update(self, workers: list[WorkerRecord], rules: Rules, now: float) -> None:
        arrived, self._arrived = self._arrived, Work()
        earlier, self._updated_at = self._updated_at, now
        if earlier is None or now <= earlier or not workers:
            return
        weight = 1 - math.exp((earlier - now) / MEMORY_S)
        self._queued += weight * (_to_clear_the_queues(workers) - self._queued)
        by_role = {worker.identity.role: worker for worker in workers}
        needed = {}
        for role in (PREFILL, DECODE):
            typical = by_role.get(role, workers[0])
            busy = arrived.worker_s(role, typical, rules) / (now - earlier)
            self._busy[role] += weight * (busy - self._busy[role])
            with_backlog = self._busy[role] + self._owed.worker_s(role, typical, rules)
            needed[role] = max(self._busy[role] / UTILISATION, with_backlog)
        needed[PREFILL] = max(needed[PREFILL], self._queued)
        # A pool with no other beside it does both jobs.
        self.workers = needed if len(by_role) > 1 else dict.fromkeys(needed, sum(needed.values()))


def _allowed_s(state: RequestState) -> float:
    """A caller's own deadline may be next to nothing. No new worker would come in time for it."""
    return max(state.route.slo.completion_s, PRESSING_S)


def _work_of(state: RequestState) -> tuple[Group, Amount, Amount]:
    answer = state.decode_amount()
    answer.context *= answer.tokens
    group = state.group._replace(tenant=None, weight=1.0, ttft_s=math.inf)
    return group, state.prompt_amount(), answer


def _decoding_s(group: Group, answers: Amount, worker: WorkerRecord, rules: Rules) -> float:
    """Little's Law: answers stay for as many steps as they have tokens, and a step holds so many.

    The pace, the KV pool or the batch size decides how many, and so how many steps it takes.
    """
    costs, lane = worker.costs, rules.lane(group.traffic_class)
    computing_s = answers.tokens * costs.decode_s(0) + answers.context * costs.context_s
    tpot_budget_s = (
        group.tpot_budget_s
        if group.tpot_budget_s < math.inf
        else costs.fill_s(rules.responsive_step_s)
    )
    kv_tokens = lane.max_kv_share * worker.load.kv_blocks_total * BLOCK_TOKENS
    steps = max(
        computing_s / (max(tpot_budget_s, costs.shortest_s) - costs.step_s),
        answers.context / kv_tokens,
        answers.tokens / lane.max_batch_size,
    )
    return computing_s + steps * costs.step_s


def _to_clear_the_queues(workers: list[WorkerRecord]) -> float:
    """Workers that would compute the queued prompts within their first-token targets."""
    return sum(
        min(prompts.prompts_s(worker.costs) / group.ttft_s, prompts.requests)
        for worker in workers
        for group, prompts in worker.prompts.groups.items()
    )
