"""The operations that treat each row by itself."""

import numpy as np

from hotstage.engine.backends.cpu.paging import head_in_block, table_at
from hotstage.engine.backends.cpu.simd import (
    first_lanes,
    fma,
    item_bytes,
    lane_sum,
    load,
    load_one,
    splat,
    store,
    store_first,
)
from hotstage.engine.backends.cpu.target import LANES, PANEL, inline, kernel
from hotstage.engine.backends.cpu.tile import place_in_strip
from hotstage.engine.backends.cpu.workspace import NONE, Floats, Instruction, Workspace
from hotstage.kv_cache.spec import BLOCK_TOKENS


@kernel
def embed(work: Workspace, op: Instruction, row: int) -> None:
    """Looks up a token. The table is packed like any matrix, so a tied head needs no copy."""
    token_id = work.token_ids[row]
    panel, column = divmod(token_id, PANEL)
    strip_at = op.at + panel * PANEL * op.k + column // LANES * 2 * LANES
    is_paired = item_bytes(work.matrices) == 2
    scale = np.float32(op.scale)
    if op.scales_at != NONE:
        scale *= work.vectors[op.scales_at + token_id]
    for k in range(work.sizes.hidden):
        at = strip_at + place_in_strip(k, column % LANES, is_paired, 2 * PANEL)
        store(work.hidden, row * work.sizes.hidden_stride + k, load_one(work.matrices, at) * scale)


@inline
def _norm_factor(elements: Floats, at: int, width: int, epsilon: float) -> np.float32:
    squares = splat(0.0)
    for k in range(0, width, LANES):
        values = first_lanes(load(elements, at + k), width - k)
        squares = fma(values, values, squares)
    return np.float32(1 / np.sqrt(lane_sum(squares) / width + epsilon))


@kernel
def normalize(work: Workspace, op: Instruction, row: int) -> None:
    width = work.sizes.hidden
    source, target = row * work.sizes.hidden_stride, row * work.sizes.input_stride
    factor = splat(_norm_factor(work.hidden, source, width, op.epsilon))
    for k in range(0, width, LANES):
        values = load(work.hidden, source + k) * factor * load(work.vectors, op.vector_at + k)
        store(work.input, target + k, first_lanes(values, width - k))


@kernel
def add_normalized(work: Workspace, op: Instruction, row: int) -> None:
    width = work.sizes.hidden
    source, target = row * op.stride, row * work.sizes.hidden_stride
    factor = splat(_norm_factor(work.output, source, width, op.epsilon))
    for k in range(0, width, LANES):
        values = load(work.output, source + k) * factor * load(work.vectors, op.vector_at + k)
        store_first(work.hidden, target + k, load(work.hidden, target + k) + values, width - k)


@inline
def _qk_norm(work: Workspace, head_at: int, weights_at: int, epsilon: float) -> None:
    head_dim = work.sizes.head_dim
    factor = splat(_norm_factor(work.output, head_at, head_dim, epsilon))
    for k in range(0, head_dim, LANES):
        values = load(work.output, head_at + k) * factor * load(work.vectors, weights_at + k)
        store_first(work.output, head_at + k, values, head_dim - k)


@inline
def _rotate(work: Workspace, head_at: int, rope_at: int) -> None:
    """Applies rope to one head of `output`, in place."""
    half = work.sizes.head_dim // 2
    for k in range(0, half, LANES):
        cos, sin = load(work.ropes, rope_at + k), load(work.ropes, rope_at + half + k)
        left, right = load(work.output, head_at + k), load(work.output, head_at + half + k)
        store_first(work.output, head_at + k, left * cos - right * sin, half - k)
        store_first(work.output, head_at + half + k, right * cos + left * sin, half - k)


@kernel
def store_kv(work: Workspace, op: Instruction, row: int) -> None:
    kv_heads, head_dim = work.sizes.kv_heads, work.sizes.head_dim
    width = work.sizes.queries_per_kv * head_dim  # Of the queries that use one KV head.
    position = work.positions[row]
    entry, slot = divmod(position, BLOCK_TOKENS)
    block = work.tables[table_at(work, op, row) + entry]
    queries_at = row * op.stride
    keys_at = queries_at + kv_heads * width
    values_at = keys_at + kv_heads * head_dim
    for head_at in range(queries_at, values_at, head_dim):
        if op.vector_at != NONE:
            weights_at = op.vector_at + (0 if head_at < keys_at else head_dim)
            _qk_norm(work, head_at, weights_at, op.epsilon)
        if op.rope_at != NONE:
            _rotate(work, head_at, op.rope_at + position * head_dim)

    scale, is_paired = splat(op.scale), item_bytes(work.pool) == 2
    for kv_head in range(kv_heads):
        source = queries_at + kv_head * width
        target = (kv_head * len(work.positions) + row) * width
        for k in range(0, width, LANES):
            queries = load(work.output, source + k) * scale
            store_first(work.queries, target + k, queries, width - k)

        target = head_in_block(work, op.at, block, kv_head)
        for dim in range(head_dim):
            key = load_one(work.output, keys_at + kv_head * head_dim + dim)
            store(work.pool, target + place_in_strip(dim, slot, is_paired, 2 * LANES), key)
        for dim in range(head_dim):
            value = load_one(work.output, values_at + kv_head * head_dim + dim)
            strip_at = target + (head_dim + dim - dim % LANES) * BLOCK_TOKENS
            at = strip_at + place_in_strip(slot, dim % LANES, is_paired, 2 * LANES)
            store(work.pool, at, value)


@kernel
def keep_sampled(work: Workspace) -> None:
    stride = work.sizes.hidden_stride
    for index in range(len(work.sampled_rows)):
        for k in range(0, stride, LANES):
            values = load(work.hidden, work.sampled_rows[index] * stride + k)
            store(work.hidden, index * stride + k, values)
