"""Carries out the plans: moves sequences between queues, and gives them blocks and steps.

Up to two steps are in flight, so that the engine never waits for a plan. A sequence's blocks
are therefore freed only after the last step that uses them has been collected.
"""

import math
from collections import deque
from collections.abc import Iterator

from hotstage.core.blocks import BlockPool
from hotstage.core.sequence import Chunk, Key, Sequence, Stage
from hotstage.core.step import Sample, Span
from hotstage.decode_workers.lanes import Lane
from hotstage.policy.types import Batching
from hotstage.protos.worker_pb2 import Load
from hotstage.worker.plan import choose_victim, plan_admission, plan_step

MAX_STEPS_IN_FLIGHT = 2
MAX_WAITING = 16_384

Scheduled = list[tuple[Sequence, Span]]


class Scheduler:
    def __init__(self, classes: dict[str, Batching], pool: BlockPool) -> None:
        self.sequences: dict[Key, Sequence] = {}
        self.in_flight: deque[Scheduled] = deque()
        self.due_at = math.inf  # When work that is being held back for a fuller batch must run.
        self._pool = pool
        self._lanes = {name: Lane(limits) for name, limits in classes.items()}
        self._by_urgency = list(self._lanes.values())
        self._preemptions = 0

    def load(self) -> Load:
        running = sum(len(lane.admitted) for lane in self._by_urgency)
        return Load(
            running=running,
            waiting=len(self.sequences) - running,
            kv_blocks_used=self._pool.used,
            kv_blocks_total=self._pool.total,
            preemptions=self._preemptions,
        )

    def objection(self, sequence: Sequence) -> str | None:
        """Why this worker cannot take the sequence, if it cannot."""
        lane = self._lanes.get(sequence.traffic_class)
        if lane is None:
            return f"it has no lane for the class {sequence.traffic_class}"
        if len(lane.waiting) >= MAX_WAITING:
            return f"its queue for {sequence.traffic_class} is full"
        if sequence.blocks_to_finish > self._pool.total:
            return f"the request needs {sequence.blocks_to_finish} KV blocks of {self._pool.total}"
        return None

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.key] = sequence
        self._lanes[sequence.traffic_class].waiting.append(sequence)

    def end(self, sequence: Sequence) -> None:
        lane = self._lanes[sequence.traffic_class]
        (lane.waiting if sequence.stage is Stage.WAITING else lane.admitted).remove(sequence)
        del self.sequences[sequence.key]
        sequence.stage = Stage.ENDED
        if sequence.steps_in_flight == 0:
            self._release(sequence)

    def admit(self) -> list[Sequence]:
        admitted = plan_admission(self._by_urgency, self._pool.free, self._pool.total)
        for sequence in admitted:
            lane = self._lanes[sequence.traffic_class]
            lane.waiting.remove(sequence)
            lane.admitted.append(sequence)
            sequence.blocks = self._pool.allocate(sequence.blocks_to_start)
            sequence.stage = Stage.RUNNING if sequence.source is None else Stage.PULLING
        return admitted

    def next_step(self, now: float) -> Scheduled:
        """The step to submit now. It is empty if there is none."""
        self.due_at = math.inf
        while self._can_submit():
            plan = plan_step(self._by_urgency)
            if plan.due_at > now:
                self.due_at = plan.due_at
                break
            if len(plan.growing) <= self._pool.free:
                for sequence in plan.growing:
                    sequence.blocks += self._pool.allocate(1)
                self.in_flight.append(self._schedule(plan.chunks))
                return self.in_flight[-1]
            if self.in_flight:
                break  # That step may free blocks, and it may be reading a victim's.
            self._preempt(choose_victim(self._by_urgency))
        return []

    def collect(self, samples: list[Sample]) -> Iterator[tuple[Sequence, Sample]]:
        """Retire the oldest step. Yields its samples, less those of sequences that have ended."""
        remaining = iter(samples)
        for sequence, span in self.in_flight.popleft():
            sequence.steps_in_flight -= 1
            sample = None if span.sampling is None else next(remaining)
            if sequence.stage is Stage.ENDED:
                if sequence.steps_in_flight == 0:
                    self._release(sequence)
            elif sample is not None:
                yield sequence, sample

    def _can_submit(self) -> bool:
        if len(self.in_flight) >= MAX_STEPS_IN_FLIGHT:
            return False
        # A step with a prompt in it is long. Planning past it would save little, and would make
        # an urgent request wait for two such steps.
        return not any(len(span.token_ids) > 1 for step in self.in_flight for _, span in step)

    def _schedule(self, chunks: list[Chunk]) -> Scheduled:
        scheduled = []
        samples = 0
        for chunk in chunks:
            sequence, tokens = chunk.sequence, chunk.tokens
            start = sequence.computed
            span = Span(
                start=start,
                token_ids=sequence.token_ids[start : start + tokens],
                blocks=sequence.blocks,
                sampling=sequence.sampling if chunk.is_sampled else None,
                pending_sample=sequence.pending_sample if sequence.pending_tokens else None,
            )
            if chunk.is_sampled:
                sequence.pending_tokens += 1
                sequence.pending_sample = samples
                samples += 1
            sequence.computed += tokens
            sequence.steps_in_flight += 1
            sequence.has_stepped = True
            scheduled.append((sequence, span))
        return scheduled

    def _preempt(self, sequence: Sequence) -> None:
        """Drop its KV. It is recomputed from its tokens when there is room again."""
        lane = self._lanes[sequence.traffic_class]
        lane.admitted.remove(sequence)
        lane.waiting.appendleft(sequence)
        sequence.stage = Stage.WAITING
        sequence.computed = 0
        sequence.source = None
        self._release(sequence)
        self._preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self._pool.release(sequence.blocks)
        sequence.blocks = []
