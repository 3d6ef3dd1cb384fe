"""`hotstage bench engine`: the cpu back end alone, with no server around it.

Each figure is the best of its rounds. Within a round the contestants and the limits take turns,
so that a noisy machine treats them alike.
"""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from hotstage.bench.baseline import Baseline
from hotstage.bench.limits import Limits
from hotstage.bench.table import print_table
from hotstage.core.blocks import blocks_for
from hotstage.core.step import Span, Step
from hotstage.engine import model
from hotstage.engine.checkpoint import Checkpoint
from hotstage.engine.cpu.backend import CpuBackend
from hotstage.engine.cpu.target import INSTRUCTION_SET
from hotstage.engine.cpu.workspace import Kind
from hotstage.engine.engine import ModelEngine
from hotstage.engine.group import Group
from hotstage.engine.interface import DTYPE_BYTES, EngineSettings
from hotstage.engine.weights import Weights
from hotstage.launch import hub
from hotstage.launch.prepare import fetch_weights
from hotstage.policy.types import DEFAULT_MODEL, Model
from hotstage.progress import announce
from hotstage.protos.worker_pb2 import Sampling

CONTEXT = 256
BATCH_SIZES = (1, 8, 32)
ROUNDS = 5
STEPS_PER_ROUND = 4
TABLE_BLOCKS = blocks_for(CONTEXT + 1)
PREFILL = 0  # In place of a batch size.


class Contestant:
    """Hotstage's engine, from a step's submission to its sampled tokens."""

    def __init__(self, checkpoint: Checkpoint, threads: int, prompt_ids: list[int]) -> None:
        settings = EngineSettings(
            backend="cpu",
            device="cpu",
            dtype="bfloat16",
            threads=threads,
            kv_blocks=max(BATCH_SIZES) * TABLE_BLOCKS,
            max_context=CONTEXT + 1,
        )
        self._backend = CpuBackend(checkpoint, Weights(checkpoint, settings), settings, Group())
        self.engine = ModelEngine(checkpoint.architecture, self._backend)
        self._prompt_ids = prompt_ids
        self.prefill_seconds()
        kv, every_layer = self.engine.kv, slice(None)
        for sequence in range(1, max(BATCH_SIZES)):
            kv.write(every_layer, _table(sequence), kv.read(every_layer, _table(0)))

    def prefill_seconds(self) -> float:
        span = Span(start=0, token_ids=self._prompt_ids, blocks=_table(0), sampling=Sampling())
        return self._time_step([span])

    def products_seconds(self) -> float:
        """The step that ran last, again, with nothing but its matrix products."""
        program = self._backend.program
        products = program[np.isin(program["kind"], [Kind.PROJECT, Kind.PROJECT_BACK])]
        return _time(lambda: self._backend.execute(products))

    def decode_seconds(self, sequences: int) -> float:
        spans = [
            Span(start=CONTEXT, token_ids=[token_id], blocks=_table(index), sampling=Sampling())
            for index, token_id in enumerate(self._prompt_ids[:sequences])
        ]
        return min(self._time_step(spans) for _ in range(STEPS_PER_ROUND))

    def _time_step(self, spans: list[Span]) -> float:
        return _time(lambda: self.engine.submit(Step(spans=spans), lambda layers: None).result())


def report(model_id: str | None, threads: int) -> None:
    checkpoint = hub.find_model(Model(id=model_id or DEFAULT_MODEL))
    fetch_weights(checkpoint)
    announce("Loading the contestants")
    prompt_ids = random.Random(0).choices(range(checkpoint.architecture.vocabulary), k=CONTEXT)
    ours = Contestant(checkpoint, threads, prompt_ids)
    baselines = {dtype: Baseline(checkpoint.folder, dtype, prompt_ids) for dtype in DTYPE_BYTES}
    limits = Limits(threads)

    bandwidth = flops = 0.0
    products = math.inf
    times: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
    for number in range(1, ROUNDS + 1):
        announce(f"Round {number} of {ROUNDS}")
        flops = max(flops, limits.flops_per_second())
        times["ours", PREFILL].append(ours.prefill_seconds())
        products = min(products, ours.products_seconds())
        bandwidth = max(bandwidth, limits.bytes_per_second())
        for size in BATCH_SIZES:
            times["ours", size].append(ours.decode_seconds(size))
        for dtype, baseline in baselines.items():
            times[dtype, PREFILL].append(baseline.prefill_seconds())
            for size in BATCH_SIZES:
                times[dtype, size].append(baseline.decode_seconds(size))

    rows = []
    for size in (PREFILL, *BATCH_SIZES):
        seconds = min(times["ours", size])
        theirs, dtype = min((min(times[dtype, size]), dtype) for dtype in baselines)
        tokens = size or CONTEXT
        needed_bytes, needed_flops = _least_work(checkpoint, size)
        rows.append(
            [
                f"decode {size}" if size else f"prefill {CONTEXT}",
                f"{tokens / seconds:.1f}",
                f"{needed_bytes / seconds / bandwidth:.0%}",
                f"{needed_flops / seconds / flops:.0%}",
                f"{tokens / theirs:.1f} ({dtype})",
                f"{theirs / seconds:.2f}x",
            ]
        )
    print_table(
        f"{checkpoint.name}, bfloat16, {CONTEXT} tokens of context, {threads} x {INSTRUCTION_SET}\n"
        f"Limits: {bandwidth / 1e9:.1f} GB/s and {flops / 1e9:.0f} GFLOP/s",
        ["work", "tokens/s", "of bandwidth", "of FLOP/s", "transformers, tokens/s", "speed-up"],
        rows,
    )
    ratio = min(times["ours", PREFILL]) / products
    print(f"Prefill takes {ratio:.2f}x the {products * 1000:.0f} ms of its matrix products alone.")


def _least_work(checkpoint: Checkpoint, size: int) -> tuple[int, int]:
    """The bytes that a step must read, and the floating-point operations that it must do."""
    shape = checkpoint.architecture
    head = shape.vocabulary * shape.hidden
    layers = model.parameter_count(shape) - head * (1 if shape.tied_head else 2)
    rows, sequences, context = (size, size, CONTEXT) if size else (CONTEXT, 1, CONTEXT // 2)
    kv = shape.layers * shape.kv_numbers * CONTEXT * sequences
    attention = 2 * shape.layers * shape.heads * shape.head_dim * context
    numbers_read = layers + head + kv
    return numbers_read * DTYPE_BYTES["bfloat16"], 2 * (
        rows * (layers + attention) + sequences * head
    )


def _table(sequence: int) -> list[int]:
    return list(range(sequence * TABLE_BLOCKS, (sequence + 1) * TABLE_BLOCKS))


def _time(work: Callable[[], object]) -> float:
    started_at = time.perf_counter()
    work()
    return time.perf_counter() - started_at
