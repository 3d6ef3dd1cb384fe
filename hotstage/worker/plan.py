"""A worker's decisions, as plain functions of its lanes. Lanes come most urgent first."""

from dataclasses import dataclass

from hotstage.core.blocks import BLOCK_TOKENS
from hotstage.core.sequence import Chunk, Sequence, Stage
from hotstage.decode_workers.lanes import Lane
from hotstage.prefill_workers.chunks import plan_chunks


@dataclass(frozen=True, slots=True)
class Plan:
    chunks: list[Chunk]
    growing: list[Sequence]  # Each needs one more block. Prompts got all theirs when admitted.
    due_at: float  # When some lane wants this step to run. The other lanes then ride along.


def plan_step(lanes: list[Lane]) -> Plan:
    shares = [_plan_lane(lane) for lane in lanes]
    chunks = [chunk for share in shares for chunk in share]
    return Plan(
        chunks=chunks,
        growing=[
            chunk.sequence
            for chunk in chunks
            if chunk.sequence.computed == len(chunk.sequence.blocks) * BLOCK_TOKENS
        ],
        due_at=min(lane.due_at(share) for lane, share in zip(lanes, shares, strict=True)),
    )


def _plan_lane(lane: Lane) -> list[Chunk]:
    """Decodes go first, so that a long prompt never stalls an answer."""
    decodes, prompts = [], []
    for sequence in lane.admitted:
        tokens = sequence.tokens_to_compute
        if tokens == 1:
            decodes.append(Chunk(sequence, 1, is_sampled=True))
        elif tokens > 1:
            prompts.append(sequence)
    return decodes + plan_chunks(prompts, lane.limits.max_batch_tokens - len(decodes))


def plan_admission(lanes: list[Lane], free_blocks: int, total_blocks: int) -> list[Sequence]:
    """The waiting sequences that get their blocks now."""
    chosen: list[Sequence] = []
    # Leave each sequence a block to grow into, or admitting one would soon preempt another.
    spare_blocks = free_blocks - sum(len(lane.admitted) for lane in lanes)
    half_pool = total_blocks // 2
    for lane in lanes:
        if not lane.waiting:
            continue
        places = lane.capacity - len(lane.admitted)
        backlog = sum(sequence.tokens_to_compute for sequence in lane.admitted)
        for sequence in lane.waiting:
            # A prompt that the next step has no room for would only keep blocks from others.
            is_early = sequence.source is None and backlog >= lane.limits.max_batch_tokens
            # So would offers that queue for a decoder: the lower classes' get half of the pool.
            is_crowding = sequence.hand_off and lane is not lanes[0] and spare_blocks < half_pool
            if places == 0 or is_early or is_crowding:
                break
            if sequence.blocks_to_start > spare_blocks:
                return chosen  # Skipping ahead would let short prompts starve a long one.
            chosen.append(sequence)
            places -= 1
            spare_blocks -= sequence.blocks_to_start + 1
            backlog += len(sequence.token_ids) if sequence.source is None else 0
    return chosen


def choose_victim(lanes: list[Lane]) -> Sequence:
    """Who gives way when KV runs out: the youngest of the least urgent class."""
    return next(
        sequence
        for lane in reversed(lanes)
        for sequence in reversed(lane.admitted)
        if sequence.stage is Stage.RUNNING
    )
