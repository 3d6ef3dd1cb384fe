"""The operations that treat each row by itself."""

import numpy as np

from hotstage.core.blocks import BLOCK_TOKENS
from hotstage.engine.cpu.attention import head_in_block
from hotstage.engine.cpu.simd import exp, first_lanes, fma, lane_sum, load, load_one, splat, store
from hotstage.engine.cpu.target import LANES, PANEL, inline, kernel
from hotstage.engine.cpu.workspace import Instruction, Workspace


@kernel
def embed(work: Workspace, op: Instruction, row: int) -> None:
    """The table is packed like any matrix, so a tied output head needs no second copy."""
    panel, column = divmod(work.token_ids[row], PANEL)
    panel_at = op.at + panel * PANEL * op.inner
    is_interleaved = work.weights.itemsize == 2
    for k in range(work.sizes.hidden):
        within = (k & ~1) * PANEL + 2 * column + (k & 1) if is_interleaved else k * PANEL + column
        value = load_one(work.weights, panel_at + within)
        store(work.hidden, row * work.sizes.hidden_stride + k, value)


@kernel
def norm(work: Workspace, op: Instruction, row: int) -> None:
    width = work.sizes.hidden
    source, target = row * work.sizes.hidden_stride, row * work.sizes.operand_stride
    squares = splat(0.0)
    for k in range(0, width, LANES):
        values = first_lanes(load(work.hidden, source + k), width - k)
        squares = fma(values, values, squares)
    factor = splat(1 / np.sqrt(lane_sum(squares) / width + work.sizes.norm_epsilon))
    for k in range(0, width, LANES):
        values = load(work.hidden, source + k) * factor * load(work.weights, op.at + k)
        store(work.operand, target + k, first_lanes(values, width - k))


@kernel
def gate(work: Workspace, op: Instruction, row: int) -> None:
    width = work.sizes.intermediate
    source, target = row * op.columns, row * work.sizes.operand_stride
    for k in range(0, width, LANES):
        gates, ups = load(work.product, source + k), load(work.product, source + width + k)
        values = gates / (splat(1.0) + exp(splat(0.0) - gates)) * ups
        store(work.operand, target + k, first_lanes(values, width - k))


@inline
def _rotate(work: Workspace, head_at: int, position: int) -> None:
    """Rotate one head of the product, in place."""
    half = work.sizes.head_dim // 2
    rope_at = position * 2 * half
    for k in range(half):
        cos, sin = load_one(work.rope, rope_at + k), load_one(work.rope, rope_at + half + k)
        left = load_one(work.product, head_at + k)
        right = load_one(work.product, head_at + half + k)
        store(work.product, head_at + k, left * cos - right * sin)
        store(work.product, head_at + half + k, right * cos + left * sin)


@kernel
def store_kv(work: Workspace, op: Instruction, row: int) -> None:
    kv_heads, group, head_dim = work.sizes.kv_heads, work.sizes.group, work.sizes.head_dim
    position = work.positions[row]
    entry, slot = divmod(position, BLOCK_TOKENS)
    block = work.tables[work.table_starts[row] + entry]
    queries_at = row * op.columns
    keys_at = queries_at + kv_heads * group * head_dim
    values_at = keys_at + kv_heads * head_dim
    for head_at in range(queries_at, values_at, head_dim):
        _rotate(work, head_at, position)

    scale = np.float32(1 / np.sqrt(head_dim))
    for kv_head in range(kv_heads):
        source = queries_at + kv_head * group * head_dim
        target = (kv_head * len(work.positions) + row) * group * head_dim
        for k in range(group * head_dim):
            store(work.queries, target + k, load_one(work.product, source + k) * scale)

        target = head_in_block(work, op.at, block, kv_head)
        for dim in range(head_dim):
            key = load_one(work.product, keys_at + kv_head * head_dim + dim)
            store(work.pool, target + dim * BLOCK_TOKENS + slot, key)
        for dim in range(0, head_dim, LANES):
            values = load(work.product, values_at + kv_head * head_dim + dim)
            at = target + (head_dim + dim) * BLOCK_TOKENS + slot * LANES
            store(work.pool, at, first_lanes(values, head_dim - dim))


@kernel
def keep_sampled(work: Workspace) -> None:
    stride = work.sizes.hidden_stride
    for index in range(len(work.sampled_rows)):
        for k in range(0, stride, LANES):
            values = load(work.hidden, work.sampled_rows[index] * stride + k)
            store(work.hidden, index * stride + k, values)
