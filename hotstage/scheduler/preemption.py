"""Which running sequences are preempted: they give up their blocks, and recompute them later."""

from collections.abc import Iterator
from dataclasses import dataclass

from hotstage.kv_cache.manager import KVCacheManager
from hotstage.scheduler.lanes import Lane
from hotstage.scheduler.priority import Conditions, heavy_tenants
from hotstage.scheduler.sequence import Sequence, Stage
from hotstage.slo.deadlines import Urgency

# A class with a `min_share` keeps its oldest sequence, if that holds up to this share of the pool.
MAX_PROTECTED_SHARE = 1 / 2


@dataclass(frozen=True, slots=True)
class Preempt:
    """The decision to send these running sequences back to their queues."""

    victims: list[Sequence]


def preempt_for_growth(lanes: list[Lane]) -> Preempt:
    """Chooses the victim when a step needs more blocks than are free."""
    return Preempt([next(_youngest_first(lanes))])


def preempt_lower_classes(lanes: list[Lane], blocks: int, cache: KVCacheManager) -> Preempt | None:
    """Chooses victims in these lanes that free this many blocks, or None if all are too few."""
    protected = [
        lane.admitted[0]
        for lane in lanes
        if lane.admitted and lane.min_share > 0
        if lane.admitted[0].table.held_blocks <= MAX_PROTECTED_SHARE * cache.total_blocks
    ]
    victims = []
    for victim in _youngest_first(lanes):
        if victim not in protected:
            victims.append(victim)
            blocks -= victim.table.held_blocks + cache.growth_blocks
            if blocks <= 0:
                return Preempt(victims)
    return None


def preempt_heavy_tenant(lane: Lane, newcomer: Sequence, conditions: Conditions) -> Preempt | None:
    """Chooses a victim so that a light tenant's pressed request need not wait behind a flood."""
    if newcomer.urgency(conditions.start, conditions.costs) is not Urgency.PRESSED:
        return None
    heavy = heavy_tenants(lane, against=newcomer)
    victims = (victim for victim in _youngest_first([lane]) if victim.deadlines.tenant in heavy)
    return next((Preempt([victim]) for victim in victims), None)


def _youngest_first(lanes: list[Lane]) -> Iterator[Sequence]:
    """The sequences that can be preempted, from the lowest class up. The youngest lose least."""
    for lane in reversed(lanes):
        for sequence in reversed(lane.admitted):
            # A prompt that has been offered would keep its blocks through its lease.
            is_offered = sequence.run.hand_off and sequence.pending_tokens
            if sequence.stage is Stage.RUNNING and not is_offered:
                yield sequence
