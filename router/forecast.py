"""What a request would meet on each worker, by the ledger and that worker's step-time model."""

import math
from dataclasses import dataclass

from hotstage.core.blocks import BLOCK_TOKENS
from hotstage.core.step_time import StepCosts
from hotstage.router.entry import Entry
from hotstage.router.ledger import Amount, Group, Tally, WorkerRecord
from hotstage.router.rules import Rules

STEPS_IN_HAND = 3
LEAST_PROMPT_SHARE = 0.02  # Of a worker's time. It keeps a hopeless forecast finite.


@dataclass(frozen=True, slots=True, kw_only=True)
class Outlook:
    worker: WorkerRecord
    is_idle: bool  # Nothing there goes ahead of the request.
    queued_s: float  # The work in the prompts that do.
    backlog_s: float  # The same, and in the answers.
    needs_prompts: bool  # Of the request's class. With a few steps' worth it has enough.
    fill_s: float  # The longest step that it may have to wait for.
    first_token_s: float  # If its prompt is computed here.
    step_s: float  # If it decodes here.
    pace_s: float  # What that step must not exceed, for it and for those already there.
    fullness: float  # Of the places and the KV that its class may use; it waits beyond 1.


def outlook(worker: WorkerRecord, entry: Entry, rules: Rules) -> Outlook:
    costs, own, lane = worker.costs, entry.group, rules.lane(entry.group.traffic_class)
    prompts, class_prompts = _amounts_ahead(own, worker.prompts, rules, by_deadline=True)
    decodes, class_decodes = _amounts_ahead(own, worker.decodes, rules, by_deadline=False)
    groups = ahead_of(own, worker.decodes, rules)
    pace_s = min((_reachable(group.pace_s, costs) for group in groups), default=math.inf)

    available = 1 - _promised_below(own, worker, rules)
    fill_s = costs.fill_s(rules.responsive_step_s)
    decoding_s = costs.step_s + decode_s(decodes, costs)
    # Prompts get what the decodes leave of each step.
    chunk_s = min(fill_s - costs.step_s, costs.chunk_s(0, lane.max_batch_tokens))
    chunk_s = min(chunk_s, pace_s * available - decoding_s)
    prompt_share = max(available * chunk_s / (decoding_s + max(chunk_s, 0)), LEAST_PROMPT_SHARE)
    queued_s = prompt_s(prompts, costs)
    work_s = queued_s + prompt_s(entry.prompt_amount(), costs)
    step_under_way_s = min(fill_s, pace_s) / 2 if worker.prompts or worker.decodes else 0.0
    backlog_s = queued_s + answers_s(decodes, costs)

    decodes.add(entry.decode_amount(), 1)
    kv_tokens = lane.max_kv_share * worker.load.kv_blocks_total * BLOCK_TOKENS
    places = min(lane.max_batch_size, lane.max_batch_tokens)
    return Outlook(
        worker=worker,
        is_idle=prompts.requests == 0 and decodes.requests == 1,
        queued_s=queued_s,
        backlog_s=backlog_s,
        needs_prompts=prompt_s(class_prompts, costs) < STEPS_IN_HAND * fill_s,
        fill_s=fill_s,
        first_token_s=step_under_way_s + max(work_s / prompt_share, work_s + decoding_s),
        step_s=(costs.step_s + decode_s(decodes, costs)) / available,
        pace_s=min(pace_s, _reachable(own.pace_s, costs)),
        fullness=max(decodes.context / kv_tokens, (class_decodes.requests + 1) / places),
    )


def ahead_of(own: Group, tally: Tally, rules: Rules) -> dict[Group, float]:
    """What part of each group is served before a newcomer of this one, or beside it.

    That is all of a more urgent class, and of another tenant no more than its fair share.
    """
    own_rank = rules.rank(own.traffic_class)
    parts: dict[Group, float] = {}
    requests = {own.tenant: 1.0}  # In its own class, by tenant.
    for group, amount in tally.groups.items():
        if rules.rank(group.traffic_class) <= own_rank:
            parts[group] = 1.0
        if group.traffic_class == own.traffic_class:
            requests[group.tenant] = requests.get(group.tenant, 0) + amount.requests
    for group in parts:
        if group.traffic_class == own.traffic_class and group.tenant != own.tenant:
            fair_requests = requests[own.tenant] * group.weight / own.weight
            parts[group] = min(1.0, fair_requests / requests[group.tenant])
    return parts


def _amounts_ahead(
    own: Group, tally: Tally, rules: Rules, *, by_deadline: bool
) -> tuple[Amount, Amount]:
    """In all, and in its own class."""
    total, in_class = Amount(), Amount()
    for group, part in ahead_of(own, tally, rules).items():
        if group.traffic_class == own.traffic_class:
            if by_deadline and group.ttft_s > own.ttft_s:
                part *= own.ttft_s / group.ttft_s  # Only those that have waited long are due first.
            in_class.add(tally.groups[group], part)
        total.add(tally.groups[group], part)
    return total, in_class


def prompt_s(prompts: Amount, costs: StepCosts) -> float:
    return (
        prompts.tokens * costs.token_s
        + prompts.requests * costs.sample_s
        + prompts.context * costs.pair_s
    )


def decode_s(decodes: Amount, costs: StepCosts) -> float:
    """What they add to each step."""
    return decodes.requests * costs.decode_s(0) + decodes.context * costs.context_s


def answers_s(decodes: Amount, costs: StepCosts) -> float:
    """The work in their whole answers."""
    return decode_s(decodes, costs) * decodes.tokens / decodes.requests if decodes.requests else 0.0


def _reachable(pace_s: float, costs: StepCosts) -> float:
    return pace_s if pace_s >= costs.shortest_s else costs.efficient_s


def _promised_below(own: Group, worker: WorkerRecord, rules: Rules) -> float:
    """The share of the worker's time that less urgent classes have a claim to."""
    present = {group.traffic_class for group in (*worker.prompts.groups, *worker.decodes.groups)}
    lower = {
        rules.current(name) for name in present if rules.rank(name) > rules.rank(own.traffic_class)
    }
    return sum(rules.of(name).min_share for name in lower)
