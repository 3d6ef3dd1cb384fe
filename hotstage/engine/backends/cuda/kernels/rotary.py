"""Applies QK-norm and rope to queries and keys, and writes keys and values to the pool."""

import triton
import triton.language as tl
from torch import Tensor


def store_kv(
    qkv: Tensor,
    pool: Tensor,
    rope: Tensor | None,
    positions: Tensor,
    blocks: Tensor,
    norms: Tensor | None,
    epsilon: float,
) -> Tensor:
    """Returns the queries: [rows, heads, head_dim].

    qkv:     [rows, (heads + 2 * kv_heads) * head_dim]
    pool:    [pool_blocks, kv_heads, key or value, block_tokens, head_dim]
    rope:    [max_context, head_dim], cosines and then sines; None in a layer without rope
    blocks:  [rows], each row's block; -1 for a row that is only padding
    norms:   [2 * head_dim], QK-norm's weights for queries and for keys, if it has any
    """
    _, kv_heads, _, block_tokens, head_dim = pool.shape
    rows, all_heads = len(qkv), qkv.shape[1] // head_dim
    queries = qkv.new_empty(rows, all_heads - 2 * kv_heads, head_dim)
    _store_kv[(rows,)](
        queries,
        pool,
        qkv,
        rope,
        positions,
        blocks,
        norms,
        epsilon,
        HEADS=queries.shape[1],
        KV_HEADS=kv_heads,
        BLOCK_TOKENS=block_tokens,
        HEAD_DIM=head_dim,
        PADDED_HEADS=triton.next_power_of_2(all_heads),
        PADDED_PAIRS=triton.next_power_of_2(head_dim // 2),
        num_warps=8,
    )
    return queries


@triton.jit
def _store_kv(
    queries: tl.tensor,
    pool: tl.tensor,
    qkv: tl.tensor,
    rope: tl.tensor | None,
    positions: tl.tensor,
    blocks: tl.tensor,
    norms: tl.tensor | None,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_PAIRS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    position, block = tl.load(positions + row), tl.load(blocks + row)
    head = tl.arange(0, PADDED_HEADS)[:, None]  # The queries', then the keys', then the values'.
    pair = tl.arange(0, PADDED_PAIRS)[None, :]
    is_pair = pair < HEAD_DIM // 2
    exists = is_pair & (head < HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM + pair
    left = tl.load(source, exists, other=0.0).to(tl.float32)
    right = tl.load(source + HEAD_DIM // 2, exists, other=0.0).to(tl.float32)
    if norms is not None:
        mean_square = tl.sum(left * left + right * right, axis=1, keep_dims=True) / HEAD_DIM
        factor = tl.where(is_value, 1.0, tl.rsqrt(mean_square + epsilon))
        scale, is_normed = norms + tl.where(is_query, 0, HEAD_DIM) + pair, exists & ~is_value
        left *= factor * tl.load(scale, is_normed, other=1.0)
        right *= factor * tl.load(scale + HEAD_DIM // 2, is_normed, other=1.0)
    if rope is not None:
        cos = tl.load(rope + position * HEAD_DIM + pair, is_pair, other=0.0)
        sin = tl.load(rope + position * HEAD_DIM + HEAD_DIM // 2 + pair, is_pair, other=0.0)
        new_left = tl.where(is_value, left, left * cos - right * sin)
        right = tl.where(is_value, right, right * cos + left * sin)
        left = new_left

    query = queries + (row * HEADS + head) * HEAD_DIM + pair
    tl.store(query, left, exists & is_query)
    tl.store(query + HEAD_DIM // 2, right, exists & is_query)

    kv_head = tl.where(is_value, head - HEADS - KV_HEADS, head - HEADS)
    page = (block.to(tl.int64) * KV_HEADS + kv_head) * 2 + is_value.to(tl.int32)
    slot = pool + (page * BLOCK_TOKENS + position % BLOCK_TOKENS) * HEAD_DIM + pair
    is_stored = exists & (head >= HEADS) & (block >= 0)
    tl.store(slot, left, is_stored)
    tl.store(slot + HEAD_DIM // 2, right, is_stored)
