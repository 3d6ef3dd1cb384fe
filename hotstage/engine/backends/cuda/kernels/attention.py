"""Paged attention that gives a token the same bits in a prompt's chunk as in a decode.

The context is cut into segments at fixed positions. Each segment gets a softmax of its own, and
the segments are merged in order. A tile of a prompt does all that in one program. A decode's
segments go to a program each, to keep the GPU busy, and a second kernel merges them with the
same arithmetic. Keys that a query cannot see change none of its bits, so it does not matter
which other queries share its tile.

A softmax under way is three things: its highest score, its weights' total, and its values mixed
by those weights.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotstage.engine.backends.cuda.kernels.dot import add_dot
from hotstage.engine.backends.cuda.tasks import MAX_PARTS, SEGMENT_TOKENS, TASK_FIELDS, TILE_QUERIES

# Keys are found through a block table, so it takes five stages to load them two tiles ahead.
LAUNCH = {
    torch.bfloat16: {"KEYS": 64, "num_warps": 4, "num_stages": 5},
    torch.float32: {"KEYS": 16, "num_warps": 8, "num_stages": 1},  # More would not fit.
}
# For heads of more than 128 dimensions, whose tiles would not fit in shared memory otherwise.
WIDE_LAUNCH = LAUNCH | {torch.bfloat16: {"KEYS": 32, "num_warps": 8, "num_stages": 3}}
UNSEEN = tl.constexpr(-1e30)  # Not minus infinity, which would give NaN when taken from itself.


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionPlan:
    """A `tasks.Tasks` on the device. Its sizes do not depend on the step, as a graph requires."""

    count: Tensor
    tasks: Tensor
    first_parts: Tensor
    part_counts: Tensor
    positions: Tensor
    tables: Tensor  # [groups, table_entries]
    table_entries: Tensor
    window: int  # A token sees this many, itself included.
    programs: int  # How many are launched. They take the tasks in turn.


def attend(queries: Tensor, pool: Tensor, plan: AttentionPlan, group: int, scale: float) -> Tensor:
    """Returns [rows, heads * head_dim]. `group` says which block tables to use.

    queries: [rows, heads, head_dim]
    pool:    [pool_blocks, kv_heads, key or value, block_tokens, head_dim]
    """
    rows, heads, head_dim = queries.shape
    kv_heads, block_tokens = pool.shape[1], pool.shape[3]
    attended = queries.new_empty(rows, heads * head_dim)
    part_sums = queries.new_empty(MAX_PARTS, heads, 2, dtype=torch.float32)
    part_values = queries.new_empty(MAX_PARTS, heads, head_dim, dtype=torch.float32)
    common = {
        "KV_HEADS": kv_heads,
        "PER_KV": heads // kv_heads,
        "HEAD_DIM": head_dim,
        "PADDED_DIM": max(16, triton.next_power_of_2(head_dim)),
        "enable_fp_fusion": False,  # It could fuse the merge differently in the two kernels.
    }
    _attend[kv_heads, triton.cdiv(plan.programs, kv_heads)](
        attended,
        part_sums,
        part_values,
        queries,
        pool,
        plan.count,
        plan.tasks,
        plan.positions,
        plan.tables,
        plan.table_entries,
        group,
        plan.window,
        math.log2(math.e) * scale,
        BLOCK_TOKENS=block_tokens,
        SEGMENT=SEGMENT_TOKENS,
        FIELDS=TASK_FIELDS,
        QUERIES=TILE_QUERIES,
        **(WIDE_LAUNCH if head_dim > 128 else LAUNCH)[queries.dtype],
        **common,
    )
    _merge_parts[rows, kv_heads](
        attended,
        part_sums,
        part_values,
        plan.first_parts,
        plan.part_counts,
        PADDED_PER_KV=triton.next_power_of_2(heads // kv_heads),
        **common,
    )
    return attended


@triton.jit(do_not_specialize=["group"])
def _attend(
    attended: tl.tensor,
    part_sums: tl.tensor,
    part_values: tl.tensor,
    queries: tl.tensor,
    pool: tl.tensor,
    count: tl.tensor,
    tasks: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    table_entries: tl.tensor,
    group: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    PER_KV: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    SEGMENT: tl.constexpr,
    FIELDS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0)
    # A tile's queries are the heads that share this KV head, for one token after another.
    token = tl.arange(0, QUERIES) // PER_KV
    head = kv_head * PER_KV + tl.arange(0, QUERIES) % PER_KV
    dims = tl.arange(0, PADDED_DIM)[None, :]
    page_size: tl.constexpr = BLOCK_TOKENS * HEAD_DIM
    tables += group * tl.load(table_entries)

    for index in range(tl.program_id(1), tl.load(count), tl.num_programs(1)):
        task = tasks + index * FIELDS
        first_row, tokens, table = tl.load(task), tl.load(task + 1), tables + tl.load(task + 2)
        first_segment, end_segment, part = tl.load(task + 3), tl.load(task + 4), tl.load(task + 5)
        first_position = tl.load(positions + first_row)
        oldest_key, end_key = tl.maximum(first_position - window + 1, 0), first_position + tokens
        position = (first_position + token)[:, None]

        exists = (token < tokens)[:, None] & (dims < HEAD_DIM)
        places = ((first_row + token) * KV_HEADS * PER_KV + head)[:, None] * HEAD_DIM + dims
        tile = tl.load(queries + places, exists, other=0.0)

        whole = _empty_softmax(QUERIES, PADDED_DIM)
        for segment in range(first_segment, end_segment):
            highest, total, mixed = _empty_softmax(QUERIES, PADDED_DIM)
            first = tl.maximum(segment * SEGMENT, oldest_key // KEYS * KEYS)
            for start in range(first, tl.minimum((segment + 1) * SEGMENT, end_key), KEYS):
                key = start + tl.arange(0, KEYS)
                block = tl.load(table + key // BLOCK_TOKENS, key < end_key, other=0).to(tl.int64)
                page = (block * KV_HEADS + kv_head) * 2 * page_size
                slots = pool + (page + key % BLOCK_TOKENS * HEAD_DIM)[:, None] + dims
                # Other slots may hold NaN, which a weight of zero would not keep out.
                is_stored = ((key >= oldest_key) & (key < end_key))[:, None] & (dims < HEAD_DIM)
                keys = tl.load(slots, is_stored, other=0.0)
                values = tl.load(slots + page_size, is_stored, other=0.0)

                scores = add_dot(tl.zeros((QUERIES, KEYS), tl.float32), tile, tl.trans(keys))
                is_seen = (key[None, :] <= position) & (key[None, :] > position - window)
                scores = tl.where(is_seen, scores * scale, -float("inf"))
                higher = tl.maximum(highest, tl.max(scores, 1))
                weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
                highest, total = higher, total * kept + tl.sum(weights, 1)
                mixed = add_dot(mixed * kept[:, None], weights.to(values.dtype), values)
            whole = _merged(whole, (highest, total, mixed))

        if part < 0:
            tl.store(attended + places, _finished(whole), exists)
        else:
            part_head = part * KV_HEADS * PER_KV + head
            tl.store(part_sums + part_head * 2, whole[0], token == 0)
            tl.store(part_sums + part_head * 2 + 1, whole[1], token == 0)
            tl.store(part_values + part_head[:, None] * HEAD_DIM + dims, whole[2], exists)


@triton.jit
def _merge_parts(
    attended: tl.tensor,
    part_sums: tl.tensor,
    part_values: tl.tensor,
    first_parts: tl.tensor,
    part_counts: tl.tensor,
    KV_HEADS: tl.constexpr,
    PER_KV: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PADDED_PER_KV: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    first, count = tl.load(first_parts + row), tl.load(part_counts + row)
    if count > 0:
        is_head = tl.arange(0, PADDED_PER_KV) < PER_KV
        head = tl.program_id(1) * PER_KV + tl.arange(0, PADDED_PER_KV)
        dims = tl.arange(0, PADDED_DIM)[None, :]
        exists = is_head[:, None] & (dims < HEAD_DIM)
        whole = _empty_softmax(PADDED_PER_KV, PADDED_DIM)
        for part in tl.range(first, first + count, num_stages=4):
            part_head = part * KV_HEADS * PER_KV + head
            highest = tl.load(part_sums + part_head * 2, is_head, other=0.0)
            total = tl.load(part_sums + part_head * 2 + 1, is_head, other=1.0)
            mixed = tl.load(part_values + part_head[:, None] * HEAD_DIM + dims, exists, other=0.0)
            whole = _merged(whole, (highest, total, mixed))
        places = (row * KV_HEADS * PER_KV + head)[:, None] * HEAD_DIM + dims
        tl.store(attended + places, _finished(whole), exists)


@triton.jit
def _empty_softmax(QUERIES: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    highest = tl.full((QUERIES,), UNSEEN, tl.float32)
    return highest, tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, DIM), tl.float32)


@triton.jit
def _merged(earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    """Merges two softmaxes. If either is empty, the result is the other, to the bit."""
    highest = tl.maximum(earlier[0], later[0])
    of_earlier, of_later = tl.exp2(earlier[0] - highest), tl.exp2(later[0] - highest)
    total = earlier[1] * of_earlier + later[1] * of_later
    return highest, total, earlier[2] * of_earlier[:, None] + later[2] * of_later[:, None]


@triton.jit
def _finished(softmax: tl.tuple) -> tl.tensor:
    # A query that saw any key has a total of 1 or more. One that is padding may have none.
    return softmax[2] * (1.0 / tl.maximum(softmax[1], 1.0))[:, None]
