"""Where a sequence's keys and values lie in the paged pool.

A block's keys are one strip, with a column for each token. Its values are a strip for every LANES
dimensions, with a term for each token.
"""

from typing import NamedTuple

from hotstage.engine.backends.cpu.target import LANES, inline
from hotstage.engine.backends.cpu.tile import Strips
from hotstage.engine.backends.cpu.workspace import Workspace
from hotstage.kv_cache.block_pool import BLOCK_TOKENS

assert BLOCK_TOKENS == LANES, "One strip holds a block's keys."


class Context(NamedTuple):
    """What some query of the tile can see."""

    head_at: int  # Where this KV head would be in block 0 of this layer.
    table_at: int
    start: int  # A position at the start of a block.
    end: int
    is_decode: bool  # Its KV comes from memory. A prompt's tiles find it in the cache.


@inline
def head_in_block(work: Workspace, layer_at: int, block: int, kv_head: int) -> int:
    """Where a head's keys start in the pool. Its values follow them."""
    return layer_at + (block * work.sizes.kv_heads + kv_head) * work.sizes.head_numbers


@inline
def keys_at(work: Workspace, context: Context, position: int) -> int:
    """Of the block with this position, or of the last block if it is beyond that."""
    entry = min(position, context.end - 1) // BLOCK_TOKENS
    return head_in_block(work, context.head_at, work.tables[context.table_at + entry], 0)


@inline
def key_strips(work: Workspace, context: Context, position: int) -> Strips:
    return (
        keys_at(work, context, position),
        keys_at(work, context, position + BLOCK_TOKENS),
        keys_at(work, context, position + 2 * BLOCK_TOKENS),
        keys_at(work, context, position + 3 * BLOCK_TOKENS),
    )


@inline
def value_strips(work: Workspace, dim: int) -> Strips:
    """From a block's keys. Past the head's end, the last strip stands in."""
    first = (work.sizes.head_dim + dim) * BLOCK_TOKENS
    size = BLOCK_TOKENS * LANES
    last = work.sizes.head_numbers - size
    return first, min(first + size, last), min(first + 2 * size, last), min(first + 3 * size, last)
