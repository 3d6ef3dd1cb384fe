"""Causal attention over the paged pool, for a tile of queries that share a KV head.

Prefill and decode use this same code. Every sum runs in order of absolute position, and a
position that a query cannot see adds an exact zero, so tiles and chunks change no bit.
"""

import numpy as np

from hotstage.core.blocks import BLOCK_TOKENS
from hotstage.engine.cpu.simd import (
    exp,
    lane_max,
    lane_sum,
    load,
    load_one,
    maximum,
    prefetch,
    splat,
    store,
)
from hotstage.engine.cpu.target import LANES, TILE_ROWS, inline, kernel
from hotstage.engine.cpu.tile import Tile, add_term, for_any_height
from hotstage.engine.cpu.workspace import Floats, Workspace

assert BLOCK_TOKENS == LANES, "One vector holds a block's keys for one dimension."


@inline
def head_in_block(work: Workspace, layer_at: int, block: int, kv_head: int) -> int:
    """Where a head's keys start in the pool. Its values follow them."""
    return layer_at + (block * work.sizes.kv_heads + kv_head) * work.sizes.head_numbers


@inline
def _score(
    zeros: Tile,
    work: Workspace,
    head_at: int,
    table_at: int,
    context: int,
    query_at: int,
    scores: Floats,
) -> None:
    """scores[row, position] = query[row] . key[position]"""
    head_dim, stride = work.sizes.head_dim, len(scores) // TILE_ROWS
    last = (context - 1) // BLOCK_TOKENS
    for entry in range(last + 1):
        keys_at = head_in_block(work, head_at, work.tables[table_at + entry], 0)
        next_at = head_in_block(work, head_at, work.tables[table_at + min(entry + 1, last)], 0)
        sums = zeros
        for dim in range(head_dim):
            keys = load(work.pool, keys_at + dim * LANES)
            sums = add_term(sums, work.queries, query_at + dim, head_dim, keys)
            prefetch(work.pool, next_at + 2 * dim * LANES)  # Its keys and its values.
        for row in range(len(sums)):
            store(scores, row * stride + entry * BLOCK_TOKENS, sums[row])


@inline
def _mix(
    zeros: Tile,
    work: Workspace,
    head_at: int,
    table_at: int,
    context: int,
    weights: Floats,
    mixed: Floats,
) -> None:
    """mixed[row] = the sum of weights[row, position] * value[position]"""
    head_dim, stride = work.sizes.head_dim, len(weights) // TILE_ROWS
    for dim in range(0, head_dim, LANES):
        sums = zeros
        for first in range(0, context, BLOCK_TOKENS):
            block = work.tables[table_at + first // BLOCK_TOKENS]
            values_at = head_in_block(work, head_at, block, 0) + (head_dim + dim) * BLOCK_TOKENS
            # Slots past the context hold another request's numbers, and are never read.
            for slot in range(min(BLOCK_TOKENS, context - first)):
                values = load(work.pool, values_at + slot * LANES)
                sums = add_term(sums, weights, first + slot, stride, values)
        for row in range(len(sums)):
            store(mixed, row * (len(mixed) // TILE_ROWS) + dim, sums[row])


_score_tile = for_any_height(_score, LANES)
_mix_tile = for_any_height(_mix, LANES)


@inline
def _exponentiate(scores: Floats, at: int, visible: int, context: int) -> np.float32:
    """Turn a row of scores into softmax's numerators, in place, and return their sum."""
    end = at + -(-context // LANES) * LANES
    for unseen in range(at + visible, end):
        store(scores, unseen, np.float32(-np.inf))
    highest = splat(-np.inf)
    for index in range(at, end, LANES):
        highest = maximum(highest, load(scores, index))
    highest = splat(lane_max(highest))
    total = splat(0.0)
    for index in range(at, end, LANES):
        weights = exp(load(scores, index) - highest)
        store(scores, index, weights)
        total = total + weights
    return np.float32(lane_sum(total))


@kernel
def attend(work: Workspace, layer_at: int, task: int, scores: Floats, mixed: Floats) -> None:
    """`scores` and `mixed` are this thread's own, and have TILE_ROWS rows each."""
    group, head_dim = work.sizes.group, work.sizes.head_dim
    kv_head, tile = divmod(task, len(work.query_tiles) - 1)
    first, end = work.query_tiles[tile], work.query_tiles[tile + 1]
    context = work.positions[(end - 1) // group] + 1
    table_at = work.table_starts[first // group]
    head_at = head_in_block(work, layer_at, 0, kv_head)
    query_at = (kv_head * len(work.positions) * group + first) * head_dim
    scores_stride, mixed_stride = len(scores) // TILE_ROWS, len(mixed) // TILE_ROWS

    _score_tile(end - first, work, head_at, table_at, context, query_at, scores)
    for row in range(end - first):
        visible = work.positions[(first + row) // group] + 1
        total = _exponentiate(scores, row * scores_stride, visible, context)
        store(mixed, (row + 1) * mixed_stride - 1, total)  # The row's last slot is spare.
    _mix_tile(end - first, work, head_at, table_at, context, scores, mixed)

    for row in range(end - first):
        token, member = divmod(first + row, group)
        target = token * work.sizes.operand_stride + (kv_head * group + member) * head_dim
        total = load_one(mixed, (row + 1) * mixed_stride - 1)
        for dim in range(head_dim):
            store(work.operand, target + dim, load_one(mixed, row * mixed_stride + dim) / total)
