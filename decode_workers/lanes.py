"""A lane is one traffic class's queue and batch on a worker. Lanes share each forward pass."""

import math
from collections import deque
from dataclasses import dataclass, field

from hotstage.core.sequence import Chunk, Sequence
from hotstage.policy.types import Batching


@dataclass(slots=True)
class Lane:
    limits: Batching
    waiting: deque[Sequence] = field(default_factory=deque)
    admitted: list[Sequence] = field(default_factory=list)  # They hold blocks. Oldest first.

    @property
    def capacity(self) -> int:
        """Each sequence needs a token of every step, so the token limit also bounds the size."""
        return min(self.limits.max_batch_size, self.limits.max_batch_tokens)

    def due_at(self, chunks: list[Chunk]) -> float:
        """When this much work is worth a step: once the batch is full, or has waited enough."""
        if not chunks:
            return math.inf
        # A lane under way never pauses, and a prompt to be handed off waits at its decoder.
        if any(chunk.sequence.has_stepped or chunk.sequence.hand_off for chunk in chunks):
            return -math.inf
        tokens = sum(chunk.tokens for chunk in chunks)
        if len(chunks) >= self.capacity or tokens >= self.limits.max_batch_tokens:
            return -math.inf
        return min(chunk.sequence.arrived_at for chunk in chunks) + self.limits.max_wait_s
