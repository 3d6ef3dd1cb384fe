"""What goes into a worker's next step: a plain function of its lanes, most urgent first.

Fixed caps and each lane's guaranteed share are kept by the builder. Within them, deadlines that can
still be met come first, by class. Then each class in turn adds its overdue work and the rest.
"""

import math
from dataclasses import dataclass

from hotstage.scheduler.budget import Share, StepBuilder
from hotstage.scheduler.chunks import is_late_in_chunks
from hotstage.scheduler.lanes import Lane
from hotstage.scheduler.priority import (
    DUE_WITHIN_STEPS,
    OVERDUE,
    PRESSED,
    RELAXED,
    Conditions,
    Ready,
    triage,
)
from hotstage.scheduler.sequence import Chunk, Sequence
from hotstage.slo.step_time import StepCosts


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    shares: list[Share]
    chunks: list[Chunk]
    seconds: float
    spare_s: float  # That it could take besides, within its deadlines.
    growing: list[Chunk]  # Those that start beyond their sequence's blocks.
    due_at: float  # When some lane wants this step to run. The other lanes then ride along.


def plan_step(lanes: list[Lane], conditions: Conditions) -> Plan:
    ready: dict[Share, Ready] = {}
    for lane in lanes:
        work = triage(lane, conditions, leads=not ready)
        if any(work.decodes) or any(work.prompts):
            ready[Share(lane, _owed_s(lane, conditions), work.overdue)] = work
    costs = conditions.costs
    builder = StepBuilder(list(ready), costs, conditions.start, conditions.fill_s)

    for share, work in ready.items():
        _take_pressed(builder, share, work, conditions, is_top=share.lane is lanes[0])
    for share, work in ready.items():
        _take_the_rest(builder, share, work, costs)

    chunks = [chunk for share in ready for chunk in share.chunks]
    return Plan(
        shares=list(ready),
        chunks=chunks,
        seconds=builder.seconds,
        spare_s=builder.spare_s,
        growing=[c for c in chunks if c.sequence.computed == c.sequence.table.capacity],
        due_at=min((share.lane.due_at(share.chunks, costs) for share in ready), default=math.inf),
    )


def _take_pressed(
    builder: StepBuilder, share: Share, work: Ready, conditions: Conditions, *, is_top: bool
) -> None:
    # A newcomer of the top class must not have to wait for a long step of a lower one.
    longest_s = math.inf if is_top else DUE_WITHIN_STEPS * conditions.fill_s
    builder.limit_to(work.least_slack_s - conditions.costs.shortest_s)
    builder.take_due_decodes(share, work.decodes[PRESSED], longest_s)
    prompts = work.prompts[PRESSED]
    if is_top and _needs_one_piece(share.lane, prompts, conditions):
        builder.make_room_for(prompts[0])
    builder.take_due_prompts(share, prompts)
    _hasten(prompts, builder, conditions.costs)


def _take_the_rest(builder: StepBuilder, share: Share, work: Ready, costs: StepCosts) -> None:
    builder.take_decodes(share, work.decodes[OVERDUE] + work.decodes[RELAXED])
    builder.take_prompts(share, work.prompts[OVERDUE] + work.prompts[RELAXED])
    _hasten(work.prompts[OVERDUE], builder, costs)
    for sequence in work.decodes[OVERDUE]:  # Lower classes must not make it later still.
        builder.limit_to(sequence.deadlines.tpot_budget_s)


def _owed_s(lane: Lane, conditions: Conditions) -> float:
    """A debt is repaid over several steps, so that no one step stalls the other classes."""
    return max(0.0, min(lane.owed_s, 2 * lane.rules.min_share * conditions.last_step_s))


def _needs_one_piece(lane: Lane, prompts: list[Sequence], conditions: Conditions) -> bool:
    """A prompt that has its lane to itself is not cut up if that would make it late."""
    if not prompts or len(lane.admitted) + lane.waiting > 1:
        return False
    return is_late_in_chunks(prompts[0], conditions.costs, conditions.start, conditions.fill_s)


def _hasten(prompts: list[Sequence], builder: StepBuilder, costs: StepCosts) -> None:
    """While someone waits for a first token, other work joins only to make the step efficient."""
    if any(prompt.deadlines.first_due < math.inf for prompt in prompts):
        builder.limit_to(costs.efficient_s)
