"""Times a few steps of different shapes, so that a worker can predict its very first real one.

Short steps come first, and every machine runs those. Long prompts and long contexts follow for as
long as they are predicted to fit a time budget. A GPU gets through them. On most CPUs not even
the first would fit, so they cost nothing there.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from hotstage.kv_cache.spec import BLOCK_TOKENS, blocks_for, tables_over
from hotstage.protos.worker_pb2 import Sampling
from hotstage.slo.step_time import EFFICIENT_STEPS, StepTimeModel, Work
from hotstage.step import MAX_STEP_TOKENS, Span, Step

BUDGET_S = 2.0  # For all the steps. The short ones are run even if they exceed it.
SHORT_CONTEXT = 1024
GROWTH = 4  # Each long context is this many times the last, so no prediction reaches far.
FIRST_LONG_PROMPT = 2048
LONG_CHUNK_TOKENS = 512
LONG_DECODES = 16

Timings = list[tuple[Work, float]]


class _StepShape(NamedTuple):
    sequences: int
    start: int
    tokens: int  # Of each sequence.


def calibrate(
    time_step: Callable[[Step], float], kv_blocks: int, max_context: int, groups: int = 1
) -> StepTimeModel:
    """Returns the fitted model. The steps write to the pool, so call this before any request."""
    group_blocks, context = kv_blocks // groups, min(max_context, SHORT_CONTEXT)
    tables = tables_over((index % group_blocks for index in range(blocks_for(context))), groups)
    timed = _time_short_steps(time_step, tables, context)
    left_s = BUDGET_S - sum(seconds for _, seconds in timed)
    for shape in _long_shapes(group_blocks, max_context):
        spans = _spans_apart(shape, groups)
        work = Work.of(spans)
        # The first decode of a longer context touches fresh memory, so only the second counts.
        runs = 2 if shape.tokens == 1 else 1
        if runs * StepTimeModel(timed).costs.total_s(work) > left_s:
            break
        seconds = [time_step(Step(spans=spans)) for _ in range(runs)]
        timed.append((work, seconds[-1]))
        left_s -= sum(seconds)
    return StepTimeModel(timed)


def _time_short_steps(
    time_step: Callable[[Step], float], tables: list[list[int]], context: int
) -> Timings:
    timed: Timings = []

    def run(sequences: int, start: int, tokens: int) -> float:
        spans = [Span(start=start, token_ids=[0] * tokens, tables=tables, sampling=Sampling())]
        spans *= sequences
        seconds = time_step(Step(spans=spans))
        timed.append((Work.of(spans), seconds))
        return seconds

    run(1, start=context - 1, tokens=1)  # It touches fresh memory, so does not count.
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
    return timed


def _long_shapes(kv_blocks: int, max_context: int) -> Iterator[_StepShape]:
    """Yields the most useful shapes first, since the budget may end at any of them."""
    longest = min(max_context, kv_blocks * BLOCK_TOKENS)
    if longest <= SHORT_CONTEXT:
        return
    yield _StepShape(sequences=1, start=0, tokens=min(FIRST_LONG_PROMPT, longest))
    context = SHORT_CONTEXT
    while context < longest:
        context = min(context * GROWTH, longest)
        decodes = min(LONG_DECODES, kv_blocks // blocks_for(context))
        yield _StepShape(sequences=decodes, start=context - 1, tokens=1)
        yield _StepShape(sequences=1, start=context - LONG_CHUNK_TOKENS, tokens=LONG_CHUNK_TOKENS)
    if longest > FIRST_LONG_PROMPT:
        yield _StepShape(sequences=1, start=0, tokens=min(MAX_STEP_TOKENS, longest))


def _spans_apart(shape: _StepShape, groups: int) -> list[Span]:
    """Gives each sequence its own blocks. Shared ones would stay in the processor's cache."""
    blocks = blocks_for(shape.start + shape.tokens)
    return [
        Span(
            start=shape.start,
            token_ids=[0] * shape.tokens,
            tables=tables_over(range(index * blocks, (index + 1) * blocks), groups),
            sampling=Sampling(),
        )
        for index in range(shape.sequences)
    ]
