"""A lane is one traffic class's queues and batch on a worker. Lanes share each forward pass."""

import math

from hotstage.protos.worker_pb2 import LaneRules
from hotstage.scheduler.sequence import Chunk, Sequence, Stage
from hotstage.slo.fairness import Fairness
from hotstage.slo.queue import FairQueue
from hotstage.slo.step_time import StepCosts

SHARE_WINDOW_S = 10.0
OVERDUE_SHARE = 0.25  # Of the lane's time, once its overdue work has been kept waiting.
OVERDUE_GRACE_S = 0.5  # How far it may fall short of that share first.


class Lane:
    def __init__(self, rules: LaneRules, fairness: Fairness) -> None:
        self.rules = rules
        # Each sequence needs a token of every step, so the token limit also bounds the size.
        self.capacity = min(rules.max_batch_size, rules.max_batch_tokens)
        self.fairness = fairness
        # Two queues, since a prompt waits for its turn to compute, and a pull only for room.
        self.prompts: FairQueue[Sequence] = FairQueue(rules.order, fairness)
        self.pulls: FairQueue[Sequence] = FairQueue("arrival", fairness)
        self.admitted: list[Sequence] = []  # They hold blocks. Oldest first.
        self.owed_s = 0.0  # Of the worker's time, by `min_share`. Negative when it had more.
        self.owed_to_overdue_s = -OVERDUE_GRACE_S
        self.preempted_at = -math.inf  # When it last gave up KV for a more urgent class.
        self._last_arrival = -math.inf
        self._arrival_gap_s = 1.0

    @property
    def waiting(self) -> int:
        return len(self.prompts) + len(self.pulls)

    def queue_for(self, sequence: Sequence) -> FairQueue[Sequence]:
        return self.prompts if sequence.source is None else self.pulls

    def add(self, sequence: Sequence) -> None:
        if sequence.stage is Stage.WAITING:
            self.queue_for(sequence).add(sequence)
        else:
            self.admitted.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.stage is Stage.WAITING:
            self.queue_for(sequence).remove(sequence)
        else:
            self.admitted.remove(sequence)

    def note_arrival(self, now: float) -> None:
        gap_s = min(now - self._last_arrival, 1.0)
        self._arrival_gap_s += (gap_s - self._arrival_gap_s) / 2
        self._last_arrival = now

    def note_step(self, step_s: float, own_s: float) -> None:
        share = self.rules.min_share
        if self.admitted or self.waiting:
            bound_s = share * SHARE_WINDOW_S
            self.owed_s = max(-bound_s, min(self.owed_s + share * step_s - own_s, bound_s))

    def note_overdue(self, own_s: float, overdue_s: float, *, is_left_waiting: bool) -> None:
        owed_s = self.owed_to_overdue_s + OVERDUE_SHARE * own_s - overdue_s
        owed_s = max(-OVERDUE_GRACE_S, min(owed_s, OVERDUE_GRACE_S))
        self.owed_to_overdue_s = owed_s if is_left_waiting else -OVERDUE_GRACE_S

    def due_at(self, chunks: list[Chunk], costs: StepCosts) -> float:
        """When this much work is worth a step: once the batch is full, or has waited enough."""
        if not chunks:
            return math.inf
        sequences = [chunk.sequence for chunk in chunks]
        # A lane under way never pauses, and a prompt to be handed off waits at its decoder.
        if any(s.first_step_at is not None or s.hand_off for s in sequences):
            return -math.inf
        tokens = sum(chunk.tokens for chunk in chunks)
        is_capped = len(chunks) >= self.capacity or tokens >= self.rules.max_batch_tokens
        if is_capped or tokens < sum(sequence.tokens_to_compute for sequence in self.admitted):
            return -math.inf
        wait_s = self._max_wait_s(costs)
        return min(_end_of_wait(sequence, wait_s) for sequence in sequences)

    def _max_wait_s(self, costs: StepCosts) -> float:
        if self.rules.HasField("max_wait_s"):
            return self.rules.max_wait_s
        # Waiting pays only if company is likely to come sooner than a step of its own would end.
        return costs.shortest_s if self._arrival_gap_s < costs.shortest_s else 0.0


def _end_of_wait(sequence: Sequence, wait_s: float) -> float:
    """A window never takes more than half of the time to a deadline."""
    since = sequence.arrived_at
    return min(since + wait_s, (since + sequence.deadlines.next_due(since)) / 2)
