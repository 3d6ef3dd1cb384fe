"""A KV pool of the size that `hotstage serve` chooses, full, with the largest step beside it."""

import math
import random

import numpy as np
import torch
from numpy.typing import NDArray

from hotstage.engine.interface import Engine, EngineSettings
from hotstage.engine.load import load_engine
from hotstage.kv_cache.spec import BLOCK_TOKENS, blocks_for
from hotstage.launch.options import DeviceChoice, Options
from hotstage.launch.prepare import prepare
from hotstage.logits_processors import LogitsProcessors
from hotstage.models.checkpoint import Checkpoint
from hotstage.models.spec import ModelSpec
from hotstage.protos.worker_pb2 import LogitsRules, Sampling
from hotstage.step import MAX_STEP_SAMPLES, MAX_STEP_TOKENS, Sample, Span, Step
from hotstage.tools.gpu_check.checkpoint import written_model
from hotstage.tools.gpu_check.findings import Check, Figure, Figures
from hotstage.tools.gpu_check.processes import in_child
from hotstage.tools.gpu_check.scale import Scale
from hotstage.tools.gpu_check.steps import random_prompt, run_spans

PROMPT_BLOCKS = 64
PROMPT_TOKENS = PROMPT_BLOCKS * BLOCK_TOKENS - 1  # One more token fills the last block.
EVERY_LAYER = slice(None)
GREEDY = Sampling(logprobs=5)


async def check_pool(scale: Scale) -> Figures:
    device: DeviceChoice = "cpu" if scale.is_rehearsal else "cuda"
    options = Options(model=str(await written_model(scale)), device=device, port=0, grpc_port=0)
    checkpoint, settings = await in_child(_sized, options)
    yield Figure("tokens in the pool", settings.kv_tokens(checkpoint.architecture))
    yield Figure("longest context", settings.max_context)
    for figure in await in_child(fill_and_step, checkpoint, settings):
        yield figure


def _sized(options: Options) -> tuple[Checkpoint, EngineSettings]:
    """The settings that `hotstage serve` would choose for the one card that this process sees."""
    cluster = prepare(options)
    return cluster.checkpoint, next(iter(cluster.pools.values())).engine


def fill_and_step(checkpoint: Checkpoint, settings: EngineSettings) -> list[Figure]:
    """Fills the pool and runs the largest steps. If the pool is too large, memory runs out."""
    random.seed(0)
    engine, model = load_engine(checkpoint, settings), checkpoint.architecture
    figures = _check_every_block(engine, model)

    # The last positions of the longest context, over the copies that now fill the pool.
    start, table = (
        settings.max_context - BLOCK_TOKENS,
        list(range(blocks_for(settings.max_context))),
    )
    token_ids = random_prompt(model, BLOCK_TOKENS)
    samples = run_spans(
        engine, [Span(start=start, token_ids=token_ids, tables=[table], sampling=GREEDY)]
    )
    # A worker keeps two steps in flight.
    in_flight = [engine.submit(largest_step(model, table), lambda layers: None) for _ in range(2)]
    samples += [sample for step in in_flight for sample in step.result()]
    broken = sum(s.logprob is None or not math.isfinite(s.logprob) for s in samples)
    figures.append(Check("samples of the largest steps that are not finite", broken, at_most=0))
    if settings.device == "cuda":
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        pool_bytes = engine.kv.blocks * engine.kv.layout.layers * engine.kv.layout.block_bytes
        figures.append(Figure("share of the card that the pool takes", pool_bytes / total_bytes))
        figures.append(Figure("memory left after the largest steps, GB", free_bytes / 1e9))
    return figures


def _check_every_block(engine: Engine, model: ModelSpec) -> list[Figure]:
    """Copies one prompt's KV all over the pool, and continues every copy by a token.

    Most of a real pool lies beyond 2^32 bytes, where an offset of 32 bits would go wrong.
    """
    *prompt, last_id = random_prompt(model, PROMPT_TOKENS + 1)
    tables = [
        list(range(end - PROMPT_BLOCKS, end))
        for end in range(engine.kv.blocks, PROMPT_BLOCKS - 1, -PROMPT_BLOCKS)
    ]
    highest, lowest = tables[0], tables[-1]

    def prefill(table: list[int]) -> list[Sample]:
        return run_spans(engine, [Span(start=0, token_ids=prompt, tables=[table], sampling=GREEDY)])

    def decode(some_tables: list[list[int]]) -> list[Sample]:
        spans = [
            Span(start=PROMPT_TOKENS, token_ids=[last_id], tables=[table], sampling=GREEDY)
            for table in some_tables
        ]
        return run_spans(engine, spans)

    differs = prefill(highest) != prefill(lowest)
    kv = engine.kv.gather(EVERY_LAYER, lowest)
    [expected] = decode([lowest])
    for table in tables[1:-1]:
        engine.kv.scatter(EVERY_LAYER, table, kv)
    wrong = 0
    for first in range(0, len(tables), MAX_STEP_SAMPLES):
        wrong += sum(one != expected for one in decode(tables[first : first + MAX_STEP_SAMPLES]))
    return [
        Check("a prompt differs between the two ends of the pool", float(differs), at_most=0),
        Check(f"decodes that differ, of {len(tables)} that fill the pool", wrong, at_most=0),
    ]


def largest_step(model: ModelSpec, blocks: list[int]) -> Step:
    """As many tokens and samples as a step may have, and each sample of the costliest kind."""
    spans, length = [], MAX_STEP_TOKENS // MAX_STEP_SAMPLES
    for sequence in range(MAX_STEP_SAMPLES):
        token_ids = random_prompt(model, length)
        processors = LogitsProcessors(
            LogitsRules(repetition_penalty=1.1), token_ids, length, stop_ids=[]
        )
        processors.matcher = _AnyToken(model.vocabulary)
        sampling = Sampling(temperature=1, top_p=0.9, seed=sequence, logprobs=20)
        spans.append(
            Span(
                start=0,
                token_ids=token_ids,
                tables=[[blocks[sequence % len(blocks)]]],
                sampling=sampling,
                processors=processors,
            )
        )
    return Step(spans=spans)


class _AnyToken:
    """A grammar that bars nothing. Its mask takes as much memory as any other's."""

    def __init__(self, vocabulary: int) -> None:
        self._words = math.ceil(vocabulary / 32)

    def consume(self, token_ids: list[int]) -> None:
        pass

    def allowed(self) -> NDArray[np.int32]:
        return np.full(self._words, -1, np.int32)

    def discouraged(self, allowed: NDArray[np.int32]) -> list[int]:
        return []

    def error(self) -> str:
        return ""
