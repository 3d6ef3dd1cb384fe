"""Owns the kernels' memory and threads, and hands them each batch."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from hotstage.engine.backends.cpu import amx, cache, interpreter, target
from hotstage.engine.backends.cpu.matmul import ROW_BLOCK
from hotstage.engine.backends.cpu.packing import packed_weights
from hotstage.engine.backends.cpu.program import Layout, assemble
from hotstage.engine.backends.cpu.staged_attention import STAGED_QUERIES
from hotstage.engine.backends.cpu.target import LANES, PANEL, TILE_ROWS
from hotstage.engine.backends.cpu.workspace import (
    Kind,
    Numbers,
    Scratch,
    Sizes,
    Workspace,
    aligned_zeros,
    padded,
)
from hotstage.engine.batch import Batch, Indices
from hotstage.engine.interface import EngineSettings
from hotstage.engine.tensor_parallel.group import Group
from hotstage.engine.weights.reader import Weights
from hotstage.kv_cache.block_pool import BLOCK_TOKENS
from hotstage.kv_transfer.layout import KVLayout, KVMemory
from hotstage.kv_transfer.shm import SharedKV
from hotstage.models import spec as model
from hotstage.models.architecture import Architecture
from hotstage.models.checkpoint import Checkpoint


class CpuBackend:
    exact = True

    def __init__(
        self, checkpoint: Checkpoint, weights: Weights, settings: EngineSettings, group: Group
    ) -> None:
        torch.set_num_threads(settings.threads)  # For packing.
        self._shape = shape = checkpoint.architecture.share(settings.ranks)
        self._group = group
        self._vocabulary = checkpoint.architecture.vocabulary
        self.ranks = settings.ranks
        self._sizes = sizes = _sizes(shape, settings)
        self._tile_rows = amx.HEIGHT if sizes.attends_on_amx else STAGED_QUERIES
        ops = model.describe(shape)
        rope = model.rope_table(shape, settings.max_context).ravel()
        self._rope = np.pad(rope, (0, LANES))  # A last load may overhang.
        dtype = np.dtype(np.uint16 if settings.dtype == "bfloat16" else np.float32)
        self._operand_dtype = dtype if target.HAS_BF16_DOT else np.dtype(np.float32)
        self._buffers: dict[str, Numbers] = {}

        block_numbers = shape.kv_heads * sizes.head_numbers
        layout = KVLayout(
            layers=shape.layers,
            block_bytes=block_numbers * dtype.itemsize,
            contents=f"model {weights.identity}, cpu, {settings.number_format}",
        )
        memory = SharedKV.create(layout, settings.kv_blocks)
        self.kv: KVMemory = memory
        self._pool = memory.data.ravel().view(dtype)
        self.fingerprint = f"{layout.contents}, {target.INSTRUCTION_SET}, kernels {cache.VERSION}"

        places = Layout(ops, has_scales=weights.are_int8)
        packing = f"{self.fingerprint}, rank {group.rank} of {group.size}"
        name = xxhash.xxh3_128_hexdigest(packing.encode())
        self._vectors, self._matrices = packed_weights(name, places, weights)
        self.program = assemble(
            ops, places, sizes, layer_numbers=settings.kv_blocks * block_numbers
        )
        self._layer_stride, self._head_stride = self.program["stride"][[0, -1]].tolist()

        self._scratch = [self._new_scratch(settings.max_context) for _ in range(settings.threads)]
        self._helpers = [
            ThreadPoolExecutor(max_workers=1, thread_name_prefix="kernels")
            for _ in range(settings.threads - 1)
        ]

    def begin(self, batch: Batch) -> None:
        sizes, rows = self._sizes, len(batch.positions)
        products = max(rows * self._layer_stride, len(batch.sampled_rows) * self._head_stride)
        table_rows = batch.token_ids - self._group.rank * self._shape.vocabulary
        self._is_own_token = (table_rows >= 0) & (table_rows < self._shape.vocabulary)
        self._work = Workspace(
            sizes=sizes,
            matrices=self._matrices,
            vectors=self._vectors,
            rope=self._rope,
            pool=self._pool,
            hidden=self._buffer("hidden", rows * sizes.hidden_stride),
            operand=self._buffer("operand", (rows + amx.HEIGHT) * sizes.operand_stride),
            product=self._buffer("product", products + LANES),  # A last load may overhang.
            queries=self._buffer("queries", rows * self._shape.heads * sizes.head_dim),
            token_ids=table_rows * self._is_own_token,
            positions=batch.positions,
            table_starts=batch.table_starts,
            tables=batch.tables,
            sampled_rows=batch.sampled_rows,
            query_tiles=self._query_tiles(batch.span_starts * sizes.group),
        )

    def run(self, ops: range) -> None:
        program = self.program[ops.start : ops.stop]
        if self.ranks == 1:
            self.execute(program)
        else:
            self._execute_with_sums(program)
        if len(self.program) - 1 in ops:
            size = len(self._work.sampled_rows) * self._head_stride
            rows = self._work.product[:size].reshape(-1, self._head_stride)
            own = torch.from_numpy(rows[:, : self._shape.vocabulary])
            self._logits = self._group.gather_columns(own, self._vocabulary).numpy()

    def _execute_with_sums(self, program: NDArray[np.void]) -> None:
        hidden = self._work.hidden[: len(self._work.positions) * self._sizes.hidden_stride]
        done = 0
        if Kind.EMBED in program["kind"][:1]:
            self.execute(program[:1])
            hidden.reshape(-1, self._sizes.hidden_stride)[~self._is_own_token] = 0
            self._group.sum(torch.from_numpy(hidden))
            done = 1
        for index in np.flatnonzero(program["kind"] == Kind.PROJECT_BACK).tolist():
            self.execute(program[done:index])
            with self._group.summing(torch.from_numpy(hidden)):
                self.execute(program[index : index + 1])
            done = index + 1
        self.execute(program[done:])

    def execute(self, program: NDArray[np.void]) -> None:
        # New counters each time: a helper may still be reading the last call's.
        counters = aligned_zeros(len(program) * interpreter.COUNTERS_PER_INSTRUCTION, np.int64)
        shared = (program, self._work, len(self._scratch), counters)
        for helper, scratch in zip(self._helpers, self._scratch[1:], strict=True):
            helper.submit(interpreter.run, *shared, scratch)
        interpreter.run(*shared, self._scratch[0])

    def logits(self) -> NDArray[np.float32]:
        return self._logits

    def _query_tiles(self, span_starts: Indices) -> Indices:
        """Cut each span's queries into tiles. No tile crosses into the next sequence."""
        starts: list[int] = []
        for first, end in pairwise(span_starts.tolist()):
            is_tall = self._sizes.attends_on_amx or 2 * (end - first) >= STAGED_QUERIES
            starts += range(first, end, self._tile_rows if is_tall else TILE_ROWS)
        return np.array([*starts, span_starts[-1]], np.int64)

    def _new_scratch(self, max_context: int) -> Scratch:
        # A last tile may overhang. The odd length keeps rows out of each other's cache sets.
        score_stride = padded(max_context, PANEL) + PANEL + 2 * LANES
        mixed_stride = padded(self._shape.head_dim, PANEL)
        scores = aligned_zeros(self._tile_rows * score_stride, np.float32)
        operands = self._operand_dtype
        return Scratch(
            scores=scores,
            weights=scores if operands == scores.dtype else aligned_zeros(len(scores), operands),
            totals=aligned_zeros(self._tile_rows, np.float32),
            mixed=aligned_zeros(self._tile_rows * mixed_stride, np.float32),
            score_stride=score_stride,
            mixed_stride=mixed_stride,
            staged=aligned_zeros(self._sizes.operand_stride * PANEL, operands),
            sums=aligned_zeros(ROW_BLOCK * PANEL, np.float32),
        )

    def _buffer(self, name: str, size: int) -> Numbers:
        """Kept from step to step, since fresh memory costs a page fault for every 4 KB."""
        if name not in self._buffers or len(self._buffers[name]) < size:
            dtype = self._operand_dtype if name in ("operand", "queries") else np.float32
            self._buffers[name] = aligned_zeros(size, dtype)
        return self._buffers[name]


def _sizes(shape: Architecture, settings: EngineSettings) -> Sizes:
    operands = shape.hidden, shape.intermediate, shape.heads * shape.head_dim
    has_amx = target.HAS_AMX and settings.dtype == "bfloat16"
    are_whole = all(terms % amx.DEPTH == 0 for terms in operands)
    back_at = padded(shape.hidden, 64)
    return Sizes(
        hidden=shape.hidden,
        kv_heads=shape.kv_heads,
        group=shape.heads // shape.kv_heads,
        head_dim=shape.head_dim,
        head_numbers=(shape.head_dim + padded(shape.head_dim, LANES)) * BLOCK_TOKENS,
        window=shape.window,
        hidden_stride=padded(shape.hidden, PANEL),
        operand_stride=back_at + padded(max(operands[1:]), 64) + 32,  # In different cache sets.
        back_at=back_at,
        norm_epsilon=float(shape.norm_epsilon),
        projects_on_amx=has_amx and are_whole,
        attends_on_amx=has_amx and shape.head_dim % amx.DEPTH == 0,
    )
