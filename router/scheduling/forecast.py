"""What a request would meet on each worker, by the ledger and that worker's step-time model."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from hotstage.kv_cache.spec import BLOCK_TOKENS
from hotstage.router.scheduling.ledger import Amount, Group, Tally, WorkerRecord
from hotstage.router.scheduling.request_state import RequestState
from hotstage.router.scheduling.rules import Rules
from hotstage.slo.step_time import StepCosts

LEAST_PROMPT_SHARE = 0.02  # Of a worker's time. It keeps a hopeless forecast finite.


@dataclass(frozen=True, slots=True, kw_only=True)
class Outlook:
    worker: WorkerRecord
    is_idle: bool  # But for less urgent classes.
    queued_s: float  # The work in the prompts of its class and above.
    backlog_s: float  # The same, and in their answers.
    fill_s: float  # The longest step that it may have to wait for.
    first_token_s: float  # If its prompt is computed here.
    step_s: float  # If it decodes here.
    tpot_budget_s: float  # What that step must not exceed, for it and for those already there.
    fullness: float  # Of the places and the KV that its class may use; it waits beyond 1.

    @property
    def has_room(self) -> bool:
        """For its answer."""
        return self.fullness <= 1 and self.step_s <= self.tpot_budget_s


class Forecaster:
    """For one request. `open_requests` counts its class's, by tenant."""

    def __init__(self, state: RequestState, rules: Rules, open_requests: Mapping[str, int]) -> None:
        self._state = state
        self._class = state.route.traffic_class
        self._rules = rules
        self._open_requests = open_requests

    def outlook(self, worker: WorkerRecord) -> Outlook:
        costs, lane = worker.costs, self._rules.lane(self._class)
        prompts, answers = self._total(worker.prompts), self._total(worker.decodes)
        paces = (
            _reachable(group.tpot_budget_s, costs) for group, _ in self._senior(worker.decodes)
        )
        tpot_budget_s = min(paces, default=math.inf)
        available, queued_s = self._available(worker), prompts.prompts_s(costs)

        neighbours, classmates = Amount(), 1.0
        for group, amount in self._senior(worker.decodes):
            part = self._fair_part(group)
            neighbours.add(amount, part)
            classmates += part * amount.requests if group.traffic_class == self._class else 0
        first_token_s = self._first_token_s(worker, neighbours, tpot_budget_s, available)
        neighbours.add(self._state.decode_amount(), 1)
        kv_tokens = lane.max_kv_share * worker.load.kv_blocks_total * BLOCK_TOKENS
        places = min(lane.max_batch_size, lane.max_batch_tokens)

        return Outlook(
            worker=worker,
            is_idle=prompts.requests == answers.requests == 0,
            queued_s=queued_s,
            backlog_s=queued_s + answers.answers_s(costs),
            fill_s=costs.fill_s(self._rules.responsive_step_s),
            first_token_s=first_token_s,
            step_s=(costs.step_s + neighbours.each_step_s(costs)) / available,
            tpot_budget_s=min(
                tpot_budget_s, _reachable(self._state.deadlines.tpot_budget_s, costs)
            ),
            fullness=max(neighbours.context / kv_tokens, classmates / places),
        )

    def prompts_ahead(self, tally: Tally) -> Amount:
        own_ttft_s, ahead = self._state.group.ttft_s, Amount()
        for group, amount in self._senior(tally):
            part = self._fair_part(group)
            if group.traffic_class == self._class and group.ttft_s > own_ttft_s:
                part *= own_ttft_s / group.ttft_s  # Only those that have waited long are due first.
            ahead.add(amount, part)
        return ahead

    def _first_token_s(
        self, worker: WorkerRecord, answers: Amount, tpot_budget_s: float, available: float
    ) -> float:
        """Prompts get what the answers leave of each step."""
        costs = worker.costs
        fill_s = costs.fill_s(self._rules.responsive_step_s)
        decoding_s = costs.step_s + answers.each_step_s(costs)
        capped_s = costs.chunk_s(0, self._rules.lane(self._class).max_batch_tokens)
        chunk_s = max(
            0.0, min(fill_s - costs.step_s, capped_s, tpot_budget_s * available - decoding_s)
        )
        prompt_share = max(available * chunk_s / (decoding_s + chunk_s), LEAST_PROMPT_SHARE)

        work = self.prompts_ahead(worker.prompts)
        work.add(self._state.prompt_amount(worker), 1)
        work_s = work.prompts_s(costs)
        step_under_way_s = (
            min(fill_s, tpot_budget_s) / 2 if worker.prompts or worker.decodes else 0.0
        )
        return step_under_way_s + max(work_s / prompt_share, work_s + decoding_s)

    def _senior(self, tally: Tally) -> Iterator[tuple[Group, Amount]]:
        """The groups of its own class and of more urgent ones."""
        rank = self._rules.rank
        own_rank = rank(self._class)
        return (item for item in tally.everyones() if rank(item[0].traffic_class) <= own_rank)

    def _total(self, tally: Tally) -> Amount:
        total = Amount()
        for _, amount in self._senior(tally):
            total.add(amount, 1)
        return total

    def _fair_part(self, group: Group) -> float:
        """Another tenant of its class goes ahead of it, or beside it, only with a fair share."""
        deadlines = self._state.deadlines
        if group.traffic_class != self._class or group.tenant is None:
            return 1.0
        if group.tenant == deadlines.tenant:
            return 1.0
        own_requests = self._open_requests.get(deadlines.tenant, 0) + 1
        fair_requests = own_requests * group.weight / deadlines.weight
        return min(1.0, fair_requests / self._open_requests[group.tenant])

    def _available(self, worker: WorkerRecord) -> float:
        """The share of the worker's time to which no less urgent class has a claim."""
        rules, placed = self._rules, (*worker.prompts.everyones(), *worker.decodes.everyones())
        present = {rules.current(group.traffic_class) for group, _ in placed}
        lower = [name for name in present if rules.rank(name) > rules.rank(self._class)]
        return 1 - sum(rules.of(name).min_share for name in lower)


def _reachable(tpot_budget_s: float, costs: StepCosts) -> float:
    return tpot_budget_s if tpot_budget_s >= costs.shortest_s else costs.efficient_s
