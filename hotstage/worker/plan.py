"""What goes into a worker's next step: a plain function of its lanes, most urgent first.

Fixed caps and each lane's guaranteed share are kept by the draft. Within them, deadlines that can
still be met come first, by class. Then each class in turn adds its overdue work and the rest.
"""

import math
from dataclasses import dataclass

from hotstage.core.blocks import BLOCK_TOKENS
from hotstage.core.sequence import Chunk, Sequence
from hotstage.core.step_time import StepCosts
from hotstage.core.ticket import Standing
from hotstage.decode_workers.lanes import Lane
from hotstage.prefill_workers.chunks import turn_of
from hotstage.worker.draft import Draft, Share

PRESSED, OVERDUE, RELAXED = Standing


@dataclass(frozen=True, slots=True, kw_only=True)
class Conditions:
    """All that planning depends on besides the lanes."""

    start: float  # When the step would begin.
    costs: StepCosts
    fill_s: float  # The longest that a step may be for the sake of work that is not due.
    last_step_s: float
    scheduling: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    shares: list[Share]
    chunks: list[Chunk]
    seconds: float
    growing: list[Sequence]  # Each needs one more block. Prompts got all theirs when admitted.
    due_at: float  # When some lane wants this step to run. The other lanes then ride along.


@dataclass(frozen=True, slots=True)
class _Ready:
    """A lane's sequences that could step, by standing, each list in its order."""

    decodes: list[list[Sequence]]
    prompts: list[list[Sequence]]


def plan_step(lanes: list[Lane], conditions: Conditions) -> Plan:
    ready = {}
    for lane in lanes:
        if any(sequence.tokens_to_compute for sequence in lane.admitted):
            ready[Share(lane, _owed_s(lane, conditions))] = _sort(lane, conditions)
    costs = conditions.costs
    draft = Draft(list(ready), costs, conditions.start, conditions.fill_s)

    for share, work in ready.items():
        draft.take_due_decodes(share, work.decodes[PRESSED])
        draft.take_prompts(share, work.prompts[PRESSED], are_due=True)
    for share, work in ready.items():
        draft.take_decodes(share, work.decodes[OVERDUE] + work.decodes[RELAXED])
        draft.take_prompts(share, work.prompts[OVERDUE] + work.prompts[RELAXED], are_due=False)
        # Lower classes must not slow an answer that is late already, or put off a first token.
        for sequence in work.decodes[OVERDUE]:
            draft.limit_to(sequence.ticket.pace_s)
        if any(
            s.ticket.first_due < math.inf for s in work.prompts[PRESSED] + work.prompts[OVERDUE]
        ):
            draft.limit_to(costs.efficient_s)

    chunks = [chunk for share in ready for chunk in share.chunks]
    return Plan(
        shares=list(ready),
        chunks=chunks,
        seconds=draft.seconds,
        growing=[
            chunk.sequence
            for chunk in chunks
            if chunk.sequence.computed == len(chunk.sequence.blocks) * BLOCK_TOKENS
        ],
        due_at=min((share.lane.due_at(share.chunks, costs) for share in ready), default=math.inf),
    )


def _owed_s(lane: Lane, conditions: Conditions) -> float:
    """A debt is repaid over several steps, so that no one step stalls the other classes."""
    return max(0.0, min(lane.owed_s, 2 * lane.rules.min_share * conditions.last_step_s))


def _sort(lane: Lane, conditions: Conditions) -> _Ready:
    start, rank = conditions.start, lane.fairness.rank
    decodes: list[list[Sequence]] = [[], [], []]
    prompts: list[list[Sequence]] = [[], [], []]
    for sequence in lane.admitted:
        if tokens := sequence.tokens_to_compute:
            kind = decodes if tokens == 1 else prompts
            kind[sequence.standing(start, conditions.costs)].append(sequence)

    # The late take turns. The others keep their places, so a crowd makes only the newest late.
    decodes[OVERDUE].sort(key=lambda s: (s.pending_tokens, s.ticket.last_token_at))
    for sequences in decodes:
        sequences.sort(key=lambda s: rank(s.ticket.tenant))
    for sequences in prompts:
        sequences.sort(key=lambda s: turn_of(s, lane.rules.order, lane.fairness, start))

    if conditions.scheduling == "prefill-first" and any(prompts):
        decodes = [[], [], []]
    if conditions.scheduling == "decode-first" and any(decodes):
        prompts = [[], [], []]
    return _Ready(decodes, prompts)
