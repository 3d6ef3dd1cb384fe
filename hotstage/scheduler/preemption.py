"""Who gets KV blocks next, and who gives them up: plain functions of a worker's lanes."""

from collections.abc import Iterator
from dataclasses import dataclass

from hotstage.kv_cache.manager import KVCacheManager
from hotstage.scheduler.chunks import turn_of
from hotstage.scheduler.lanes import Lane
from hotstage.scheduler.priority import Conditions, hogs_against
from hotstage.scheduler.sequence import Sequence, Stage
from hotstage.slo.deadlines import Urgency

RESERVE = 1 / 8  # Of the pool. Lower classes leave it free, so that few newcomers must preempt.
MAX_OFFERED = 1 / 2  # Of the pool, in lower classes' offers that queue for a decoder.
MAX_PROTECTED = 1 / 2  # Of the pool, held by the one sequence that a guaranteed share keeps going.
MAX_PULLING_TOKENS = 8192  # For a lower class, whose copies share the link with urgent ones.
COOL_OFF_S = 10.0  # A class that gave way does not grow for this long, or it would thrash.


@dataclass(frozen=True, slots=True)
class Admit:
    sequence: Sequence


@dataclass(frozen=True, slots=True)
class Evict:
    victims: list[Sequence]


def next_move(
    lanes: list[Lane], cache: KVCacheManager, conditions: Conditions
) -> Admit | Evict | None:
    """A class with a share to claim and nothing running goes first. The rest go by rank."""
    for lane in lanes:
        if lane.owed_s > 0 and not lane.admitted:
            sequence = _next_in_line(lane, lanes, cache, conditions)
            if (
                sequence
                and cache.initial_blocks(sequence.table) <= MAX_PROTECTED * cache.total_blocks
            ):
                return _make_room(sequence, lane, lanes, cache)

    for rank, lane in enumerate(lanes):
        sequence = _next_in_line(lane, lanes, cache, conditions)
        if sequence is None or (rank > 0 and _must_hold_back(lane, cache, conditions.start)):
            continue
        if not _is_within_budget(sequence, lane, cache):
            if eviction := _displace_a_hog(sequence, lane, conditions):
                return eviction
            continue
        # Nobody skips ahead from here on, or short prompts would starve a long one.
        peers = [s for peer in lanes[: rank + 1] for s in peer.admitted]
        will_fit = not peers or expected_peak([*peers, sequence], cache) <= cache.total_blocks
        move = _make_room(sequence, lane, lanes, cache) if will_fit else None
        return move or _displace_a_hog(sequence, lane, conditions)
    return None


def choose_victim(lanes: list[Lane]) -> Sequence:
    """Who gives way when a step needs more blocks than are free."""
    return next(_youngest_first(lanes))


def expected_peak(sequences: list[Sequence], cache: KVCacheManager) -> int:
    """The most blocks that they will hold at once, if each answer is as long as expected."""
    return cache.expected_peak([(one.table, one.expected_growth) for one in sequences])


def _next_in_line(
    lane: Lane, lanes: list[Lane], cache: KVCacheManager, conditions: Conditions
) -> Sequence | None:
    """The lane's next sequence that could do something with blocks now."""
    if not lane.waiting:
        return None
    start, is_lower = conditions.start, lane is not lanes[0]

    def is_overdue(sequence: Sequence) -> bool:
        return sequence.urgency(start, conditions.costs) is Urgency.OVERDUE

    pulling_tokens = sum(len(s.token_ids) for s in lane.admitted if s.stage is Stage.PULLING)
    may_pull = not is_lower or pulling_tokens < MAX_PULLING_TOKENS
    heads = lane.pulls.heads(start, lambda _: False) if may_pull else []
    for pull in heads:
        pull.match_prefix(cache)
    for prompt in lane.prompts.heads(start, is_overdue):
        prompt.match_prefix(cache)
        is_crowding = is_lower and prompt.hand_off and _offered_share(lanes, cache) >= MAX_OFFERED
        if not is_crowding and not _is_early(prompt, lane, conditions):
            heads.append(prompt)
    return min(heads, key=lambda s: lane.fairness.rank(s.deadlines.tenant), default=None)


def _offered_share(lanes: list[Lane], cache: KVCacheManager) -> float:
    """Even if a sequence shares them. Otherwise evicting it would undo the reason to evict it."""
    tables = (sequence.table for lane in lanes for sequence in lane.admitted)
    return cache.held_outside(tables) / cache.total_blocks


def _is_early(prompt: Sequence, lane: Lane, conditions: Conditions) -> bool:
    """A prompt that the next step has no room for would only keep blocks from others."""
    start, costs = conditions.start, conditions.costs
    urgency = prompt.urgency(start, costs)
    for other in lane.admitted:
        if other.will_compute_for(prompt) and other.urgency(start, costs) <= urgency:
            return True  # It need only wait for that to be in the cache.
    turn = turn_of(prompt, lane.rules.order, lane.fairness, start)
    ahead = [
        other
        for other in lane.admitted
        if other.tokens_to_compute > 1 and other.urgency(start, costs) is urgency
        if turn_of(other, lane.rules.order, lane.fairness, start) <= turn
    ]
    tokens = sum(other.tokens_to_compute for other in ahead)
    seconds = sum(costs.chunk_s(other.computed, other.tokens_to_compute) for other in ahead)
    return tokens >= lane.rules.max_batch_tokens or seconds >= conditions.fill_s


def _must_hold_back(lane: Lane, cache: KVCacheManager, now: float) -> bool:
    is_cooling = bool(lane.admitted) and now < lane.preempted_at + COOL_OFF_S
    return is_cooling or cache.free_blocks < RESERVE * cache.total_blocks


def _is_within_budget(sequence: Sequence, lane: Lane, cache: KVCacheManager) -> bool:
    if len(lane.admitted) >= lane.capacity:
        return False
    share = lane.rules.max_kv_share
    if share == 1 or not lane.admitted:
        return True
    return expected_peak([*lane.admitted, sequence], cache) <= share * cache.total_blocks


def _make_room(
    sequence: Sequence, lane: Lane, lanes: list[Lane], cache: KVCacheManager
) -> Admit | Evict | None:
    # Leave each sequence a block to grow into, or admitting one would soon preempt another.
    growth_blocks = cache.growth_blocks * sum(len(other.admitted) for other in lanes)
    short_blocks = cache.blocks_to_start(sequence.table) + growth_blocks - cache.free_blocks
    if short_blocks <= 0:
        return Admit(sequence)
    lower_lanes = lanes[lanes.index(lane) + 1 :]
    protected = [
        lower.admitted[0]
        for lower in lower_lanes
        if lower.admitted and lower.rules.min_share > 0
        if lower.admitted[0].table.held_blocks <= MAX_PROTECTED * cache.total_blocks
    ]
    victims = []
    for victim in _youngest_first(lower_lanes):
        if victim not in protected:
            victims.append(victim)
            short_blocks -= victim.table.held_blocks + cache.growth_blocks
            if short_blocks <= 0:
                return Evict(victims)
    return None


def _displace_a_hog(sequence: Sequence, lane: Lane, conditions: Conditions) -> Evict | None:
    """A light tenant with a deadline does not wait for places or blocks that a flood has taken."""
    if sequence.urgency(conditions.start, conditions.costs) is not Urgency.PRESSED:
        return None
    hogs = hogs_against(sequence, lane)
    victims = (victim for victim in _youngest_first([lane]) if victim.deadlines.tenant in hogs)
    return next((Evict([victim]) for victim in victims), None)


def _youngest_first(lanes: list[Lane]) -> Iterator[Sequence]:
    """Those that can be preempted, from the least urgent class up. The youngest lose least."""
    for lane in reversed(lanes):
        for sequence in reversed(lane.admitted):
            # A prompt that has been offered would keep its blocks through its lease.
            is_offered = sequence.hand_off and sequence.pending_tokens
            if sequence.stage is Stage.RUNNING and not is_offered:
                yield sequence
