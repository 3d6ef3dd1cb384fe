"""Causal attention over the paged pool, for a tile of queries that share a KV head.

Prefill and decode use this same code. Every sum runs in order of absolute position, and a
position that a query cannot see adds an exact zero, so tiles and chunks change no bit.
"""

import numpy as np

from hotstage.engine.backends.cpu.amx_attention import mix_on_amx, score_on_amx
from hotstage.engine.backends.cpu.paging import (
    Context,
    head_in_block,
    key_strips,
    keys_at,
    value_strips,
)
from hotstage.engine.backends.cpu.simd import (
    Vector,
    exp_to_store,
    lane_max,
    lane_sum,
    load,
    load_one,
    maximum,
    prefetch,
    splat,
    store,
    store_first,
)
from hotstage.engine.backends.cpu.staged_attention import mix_staged, score_staged
from hotstage.engine.backends.cpu.target import (
    HAS_AMX,
    LANES,
    PANEL,
    STRIPS,
    TILE_ROWS,
    inline,
    kernel,
)
from hotstage.engine.backends.cpu.tile import Tile, add_one_term, add_two_terms, for_any_height
from hotstage.engine.backends.cpu.workspace import Floats, Scratch, Workspace
from hotstage.kv_cache.block_pool import BLOCK_TOKENS


@inline
def _score(zeros: Tile, work: Workspace, context: Context, query_at: int, scratch: Scratch) -> None:
    """scores[row, position] = query[row] . key[position]"""
    head_dim, stride = work.sizes.head_dim, scratch.score_stride
    for position in range(context.start, context.end, PANEL):
        keys = key_strips(work, context, position)
        next_keys = key_strips(work, context, position + PANEL)
        sums = zeros
        for dim in range(0, head_dim, 2):
            at = dim * LANES
            sums = add_two_terms(sums, work.queries, query_at + dim, head_dim, work.pool, keys, at)
            if context.is_decode:
                for strip in range(STRIPS):
                    prefetch(work.pool, next_keys[strip] + at)
                    prefetch(work.pool, keys[strip] + head_dim * LANES + at)  # The values.
        for row in range(len(sums)):
            store(scratch.scores, row * stride + position, sums[row])


@inline
def _mix(zeros: Tile, work: Workspace, context: Context, scratch: Scratch) -> None:
    """mixed[row] = the sum of weights[row, position] * value[position]"""
    weights, stride, pool = scratch.weights, scratch.score_stride, work.pool
    for dim in range(0, work.sizes.head_dim, PANEL):
        values = value_strips(work, dim)
        sums = zeros
        for first in range(context.start, context.end, BLOCK_TOKENS):
            at, slots = keys_at(work, context, first), min(BLOCK_TOKENS, context.end - first)
            ahead = keys_at(work, context, first + 2 * BLOCK_TOKENS)
            for slot in range(0, slots - 1, 2):
                offset = slot * LANES
                sums = add_two_terms(sums, weights, first + slot, stride, pool, values, at + offset)
                if context.is_decode:
                    for strip in range(STRIPS):
                        prefetch(pool, ahead + values[strip] + offset)
            # Slots past the context hold another request's numbers, which may not be finite.
            if slots % 2:
                last = slots - 1
                sums = add_one_term(
                    sums, weights, first + last, stride, pool, values, at + last * LANES
                )
        for row in range(len(sums)):
            store(scratch.mixed, row * scratch.mixed_stride + dim, sums[row])


_score_tile = for_any_height(_score)
_mix_tile = for_any_height(_mix)


@inline
def _highest(scores: Floats, start: int, end: int) -> Vector:
    """In every lane. It goes from both ends, since each comparison must wait for the last."""
    up, down = splat(-np.inf), splat(-np.inf)
    for offset in range(0, (end - start + 1) // 2, LANES):
        up = maximum(up, load(scores, start + offset))
        down = maximum(down, load(scores, end - LANES - offset))
    return splat(lane_max(maximum(up, down)))


@inline
def _exponentiate(
    scratch: Scratch, row: int, context: Context, position: int, window: int
) -> np.float32:
    """Turn a row of scores into softmax's numerators, and return their sum."""
    scores, at = scratch.scores, row * scratch.score_stride
    start, end = at + context.start, at + -(-context.end // LANES) * LANES
    for too_old in range(start, at + position + 1 - window):
        store(scores, too_old, np.float32(-np.inf))
    for to_come in range(at + position + 1, end):
        store(scores, to_come, np.float32(-np.inf))
    highest = _highest(scores, start, end)
    total = splat(0.0)
    for index in range(start, end, LANES):
        weights = exp_to_store(load(scores, index) - highest, scratch.weights)
        store(scratch.weights, index, weights)
        total = total + weights
    return np.float32(lane_sum(total))


@kernel
def attend(work: Workspace, layer_at: int, kv_head: int, tile: int, scratch: Scratch) -> None:
    group, head_dim, window = work.sizes.group, work.sizes.head_dim, work.sizes.window
    first, end = work.query_tiles[tile], work.query_tiles[tile + 1]
    oldest = max(work.positions[first // group] + 1 - window, 0)
    context = Context(
        head_in_block(work, layer_at, 0, kv_head),
        work.table_starts[first // group],
        oldest - oldest % BLOCK_TOKENS,
        work.positions[(end - 1) // group] + 1,
        first // group == (end - 1) // group,
    )
    query_at = (kv_head * len(work.positions) * group + first) * head_dim

    if HAS_AMX and work.sizes.attends_on_amx:
        score_on_amx(end - first, work, context, query_at, scratch)
    elif end - first > TILE_ROWS:
        score_staged(end - first, work, context, query_at, scratch)
    else:
        _score_tile(end - first, work, context, query_at, scratch)
    for row in range(end - first):
        position = work.positions[(first + row) // group]
        store(scratch.totals, row, _exponentiate(scratch, row, context, position, window))
    if HAS_AMX and work.sizes.attends_on_amx:
        mix_on_amx(end - first, work, context, scratch)
    elif end - first > TILE_ROWS:
        mix_staged(end - first, work, context, scratch)
    else:
        _mix_tile(end - first, work, context, scratch)

    for row in range(end - first):
        token, member = divmod(first + row, group)
        source = row * scratch.mixed_stride
        head_at = work.sizes.back_at + (kv_head * group + member) * head_dim
        target = token * work.sizes.operand_stride + head_at
        total = splat(load_one(scratch.totals, row))
        for dim in range(0, head_dim, LANES):
            mixed = load(scratch.mixed, source + dim) / total
            store_first(work.operand, target + dim, mixed, head_dim - dim)
