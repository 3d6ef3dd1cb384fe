"""A few steps of different shapes, so that a worker can predict its very first real one."""

from collections.abc import Callable

from hotstage.core.blocks import blocks_for
from hotstage.core.step import Span, Step
from hotstage.core.step_time import StepTimeModel, Work
from hotstage.protos.worker_pb2 import Sampling

MAX_CONTEXT = 1024


def calibrate(
    time_step: Callable[[Step], float], kv_blocks: int, max_context: int
) -> StepTimeModel:
    """It writes to the pool, so it must come before any request."""
    context = min(max_context, MAX_CONTEXT)
    table = [index % kv_blocks for index in range(blocks_for(context))]
    timed: list[tuple[Work, float]] = []

    def run(sequences: int, start: int, tokens: int) -> float:
        spans = [Span(start=start, token_ids=[0] * tokens, blocks=table, sampling=Sampling())]
        step = Step(spans=spans * sequences)
        # The first time may compile, or touch fresh memory.
        timed.append((Work.of(step.spans), min(time_step(step), time_step(step))))
        return timed[-1][1]

    shortest_s = run(1, start=0, tokens=1)
    # How many tokens it takes to tell their cost from the step's depends on the hardware.
    tokens = min(16, context // 2)
    while run(1, start=0, tokens=tokens) < 2 * shortest_s and tokens * 8 <= context:
        tokens *= 4
    run(1, start=context - tokens, tokens=tokens)
    sequences = max(2, min(tokens // 2, 32))
    run(sequences, start=0, tokens=1)
    run(sequences, start=context - 1, tokens=1)
    return StepTimeModel(timed)
