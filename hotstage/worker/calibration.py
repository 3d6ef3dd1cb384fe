"""A few steps of different shapes, so that a worker can predict its very first real one."""

from collections.abc import Callable

from hotstage.core.blocks import blocks_for
from hotstage.core.step import Span, Step
from hotstage.core.step_time import EFFICIENT_STEPS, StepTimeModel, Work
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
        spans *= sequences
        seconds = time_step(Step(spans=spans))
        timed.append((Work.of(spans), seconds))
        return seconds

    run(1, start=context - 1, tokens=1)  # It compiles and touches fresh memory, so does not count.
    timed.clear()
    shortest_s = min(run(1, start=0, tokens=1), run(1, start=0, tokens=1))
    # In a small step the arithmetic hides behind the reading of the weights, and looks cheap.
    tokens = min(32, context // 2)
    while run(1, start=0, tokens=tokens) < EFFICIENT_STEPS * shortest_s and tokens * 4 <= context:
        tokens *= 2
    run(1, start=context - tokens, tokens=tokens)
    sequences = max(2, min(tokens // 2, 64))
    run(sequences, start=0, tokens=1)
    run(sequences, start=context - 1, tokens=1)
    return StepTimeModel(timed)
