"""A traffic class's batch policy: how large its batch may grow, and how long it waits to fill."""

import math

from hotstage.kv_cache.manager import KVCacheManager
from hotstage.protos.worker_pb2 import LaneRules
from hotstage.scheduler.admission import expected_peak
from hotstage.scheduler.lanes import Chunk
from hotstage.scheduler.sequence import Sequence
from hotstage.slo.step_time import StepCosts


class ClassBatching:
    """Applies the `batching` keys of one class in the policy file, as a lane's `BatchPolicy`."""

    def __init__(self, rules: LaneRules) -> None:
        self.max_tokens = rules.max_batch_tokens
        # Each sequence needs a token of every step, so the token limit also bounds the size.
        self.max_sequences = min(rules.max_batch_size, rules.max_batch_tokens)
        self._rules = rules
        self._last_arrival = -math.inf
        self._arrival_gap_s = 1.0  # A moving average.

    def note_arrival(self, now: float) -> None:
        gap_s = min(now - self._last_arrival, 1.0)
        self._arrival_gap_s += (gap_s - self._arrival_gap_s) / 2
        self._last_arrival = now

    def has_room(self, admitted: list[Sequence], newcomer: Sequence, cache: KVCacheManager) -> bool:
        if len(admitted) >= self.max_sequences:
            return False
        share = self._rules.max_kv_share
        if share == 1 or not admitted:
            return True
        return expected_peak([*admitted, newcomer], cache) <= share * cache.total_blocks

    def due_at(self, admitted: list[Sequence], chunks: list[Chunk], costs: StepCosts) -> float:
        """Returns when the chunks should run: once the batch is full, or has waited `max_wait`."""
        # Only an idle class waits, and a split request waits only on its decode worker.
        if any(chunk.sequence.first_step or chunk.sequence.run.hand_off for chunk in chunks):
            return -math.inf
        tokens = sum(chunk.tokens for chunk in chunks)
        is_capped = len(chunks) >= self.max_sequences or tokens >= self.max_tokens
        if is_capped or tokens < sum(sequence.tokens_to_compute for sequence in admitted):
            return -math.inf
        wait_s = self._max_wait_s(costs)
        return min(_end_of_wait(chunk.sequence, wait_s) for chunk in chunks)

    def _max_wait_s(self, costs: StepCosts) -> float:
        if self._rules.HasField("max_wait_s"):
            return self._rules.max_wait_s
        # Waiting pays only if another request is likely to come before a step would have ended.
        return costs.shortest_s if self._arrival_gap_s < costs.shortest_s else 0.0


def _end_of_wait(sequence: Sequence, wait_s: float) -> float:
    """Returns when the batching window closes, which is halfway to a deadline at the latest."""
    since = sequence.arrived_at
    return min(since + wait_s, (since + sequence.deadlines.next_due(since)) / 2)
