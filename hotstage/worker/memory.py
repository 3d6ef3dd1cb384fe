"""Who gets KV blocks next, and who gives them up: plain functions of a worker's lanes."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from hotstage.core.blocks import BlockPool, blocks_for
from hotstage.core.sequence import Sequence, Stage
from hotstage.core.ticket import Standing
from hotstage.decode_workers.lanes import Lane
from hotstage.prefill_workers.chunks import turn_of
from hotstage.worker.plan import Conditions

RESERVE = 1 / 8  # Of the pool. Lower classes leave it free, so that few newcomers must preempt.
MAX_OFFERED = 1 / 2  # Of the pool, in lower classes' offers that queue for a decoder.
MAX_PROTECTED = 1 / 2  # Of the pool, held by the one sequence that a guaranteed share keeps going.
MAX_PULLING_TOKENS = 8192  # For a lower class, whose copies share the link with urgent ones.
COOL_OFF_S = 10.0  # A class that gave way does not grow for this long, or it would thrash.


@dataclass(frozen=True, slots=True)
class Admission:
    sequence: Sequence
    victims: list[Sequence] = field(default_factory=list)  # To preempt first.


def next_admission(lanes: list[Lane], pool: BlockPool, conditions: Conditions) -> Admission | None:
    starved = [lane for lane in lanes if lane.owed_s > 0 and not lane.admitted]
    for lane, is_starved in [
        *((lane, True) for lane in starved),
        *((lane, False) for lane in lanes),
    ]:
        sequence = _next_in_line(lane, lanes, pool, conditions) if lane.waiting else None
        if sequence is None:
            continue
        if is_starved and sequence.blocks_to_start > MAX_PROTECTED * pool.total:
            continue
        rank = lanes.index(lane)
        if not is_starved and _must_hold_back(lane, rank, pool, conditions.start):
            continue
        peers = [s for peer in lanes[: rank + 1] for s in peer.admitted]
        # Nobody skips ahead from here on, or short prompts would starve a long one.
        if peers and not is_starved and expected_peak([*peers, sequence]) > pool.total:
            return None
        # Leave each sequence a block to grow into, or admitting one would soon preempt another.
        spare = pool.free - sum(len(lane.admitted) for lane in lanes)
        return _make_room(sequence, sequence.blocks_to_start - spare, lanes[rank + 1 :], pool)
    return None


def choose_victim(lanes: list[Lane]) -> Sequence:
    """Who gives way when a step needs more blocks than are free."""
    return next(_youngest_first(lanes))


def expected_peak(sequences: list[Sequence]) -> int:
    """The most blocks that they will hold at once, if each answer is as long as expected."""
    peak = tokens = 0
    by_life = sorted(sequences, key=lambda sequence: sequence.expected_growth, reverse=True)
    for alive, sequence in enumerate(by_life, start=1):
        tokens += len(sequence.token_ids)
        # When this one ends, all before it have grown as much. Each may waste part of a block.
        peak = max(peak, blocks_for(tokens + alive * sequence.expected_growth) + alive // 2)
    return peak


def _next_in_line(
    lane: Lane, lanes: list[Lane], pool: BlockPool, conditions: Conditions
) -> Sequence | None:
    """The lane's next sequence, if the lane's own budgets have room for it."""
    if len(lane.admitted) >= lane.capacity:
        return None

    def is_overdue(sequence: Sequence) -> bool:
        return sequence.standing(conditions.start, conditions.costs) is Standing.OVERDUE

    is_lower = lane is not lanes[0]
    if lane.pulls and not (is_lower and _pulling_tokens(lane) >= MAX_PULLING_TOKENS):
        sequence = lane.pulls.first(conditions.start, lambda _: False)
    elif lane.prompts:
        sequence = lane.prompts.first(conditions.start, is_overdue)
        if _is_early(sequence, lane, conditions):
            return None
    else:
        return None

    if is_lower and sequence.hand_off:
        in_sequences = sum(len(s.blocks) for other in lanes for s in other.admitted)
        if pool.used - in_sequences >= MAX_OFFERED * pool.total:
            return None
    share = lane.rules.max_kv_share
    if (
        share < 1
        and lane.admitted
        and expected_peak([*lane.admitted, sequence]) > share * pool.total
    ):
        return None
    return sequence


def _pulling_tokens(lane: Lane) -> int:
    return sum(len(s.token_ids) for s in lane.admitted if s.stage is Stage.PULLING)


def _is_early(prompt: Sequence, lane: Lane, conditions: Conditions) -> bool:
    """A prompt that the next step has no room for would only keep blocks from others."""
    start, costs = conditions.start, conditions.costs

    def turn(sequence: Sequence) -> tuple[float, ...]:
        place = turn_of(sequence, lane.rules.order, lane.fairness, start)
        return sequence.standing(start, costs), *place

    own_turn = turn(prompt)
    ahead = [s for s in lane.admitted if s.tokens_to_compute > 1 and turn(s) <= own_turn]
    tokens = sum(s.tokens_to_compute for s in ahead)
    seconds = sum(costs.chunk_s(s.computed, s.tokens_to_compute) for s in ahead)
    return tokens >= lane.rules.max_batch_tokens or seconds >= conditions.fill_s


def _must_hold_back(lane: Lane, rank: int, pool: BlockPool, now: float) -> bool:
    is_cooling = bool(lane.admitted) and now < lane.gave_way_at + COOL_OFF_S
    return rank > 0 and (is_cooling or pool.free < RESERVE * pool.total)


def _make_room(
    sequence: Sequence, short_blocks: int, lower_lanes: list[Lane], pool: BlockPool
) -> Admission | None:
    protected = {
        lane.admitted[0]
        for lane in lower_lanes
        if lane.admitted and lane.rules.min_share > 0
        if len(lane.admitted[0].blocks) <= MAX_PROTECTED * pool.total
    }
    victims = []
    for victim in _youngest_first(lower_lanes):
        if short_blocks <= 0:
            break
        # A prompt that has been offered keeps its blocks through its lease.
        if victim not in protected and not (victim.hand_off and victim.pending_tokens):
            victims.append(victim)
            short_blocks -= len(victim.blocks) + 1
    return Admission(sequence, victims) if short_blocks <= 0 else None


def _youngest_first(lanes: list[Lane]) -> Iterator[Sequence]:
    """Those that can be preempted, from the least urgent class up. The youngest lose least."""
    for lane in reversed(lanes):
        yield from (s for s in reversed(lane.admitted) if s.stage is Stage.RUNNING)
