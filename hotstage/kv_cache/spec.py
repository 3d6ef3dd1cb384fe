"""How a model's KV is laid out in blocks, and how many blocks a request takes.

Layers that keep their KV equally long form a group, and a sequence has one block table for each
group. A full group keeps every block. A windowed group keeps only the blocks that its next token
can attend to.

All groups draw on one pool. A block holds BLOCK_TOKENS tokens of every layer of one group, so the
groups are made equally large: Gemma 3's 15 windowed and 3 full layers become six groups of three.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from hotstage.models.spec import ModelSpec

BLOCK_TOKENS = 16
MAX_PADDING = 1 / 6  # Unused pool layers, as a fraction of the model's. Fewer groups cost less CPU.
MIN_CHUNK_BLOCKS = 32  # A long prompt has this many beyond its window, unless that is smaller.

Window = int | None  # The tokens that a token attends to, itself included. None is all of them.


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def reusable_blocks(tokens: int) -> int:
    """The blocks that a cache can supply. The last token must be computed, for its logits."""
    return max(tokens - 1, 0) // BLOCK_TOKENS


def reusable_tokens(tokens: int) -> int:
    return reusable_blocks(tokens) * BLOCK_TOKENS


def tables_over(blocks: Iterable[int], groups: int) -> list[list[int]]:
    """Block tables for a step that bypasses the cache manager, such as a warm-up.

    Each group gets blocks of its own, so `blocks` must be below the pool's size over `groups`.
    """
    firsts = [block * groups for block in blocks]
    return [[first + group for first in firsts] for group in range(groups)]


class KVFootprint:
    """What a request takes of a worker's pool, as a function of its length.

    Pools are measured in blocks, or in the unit of `workers.kv_tokens`: tokens with KV in every
    layer. A request to a windowed model takes fewer such tokens than it has.
    """

    def __init__(self, windows: Sequence[Window]) -> None:
        """A window of None or 0 is a full group. No windows at all are one full group."""
        # The blocks that each group keeps behind the block of the next token. None is all of them.
        self.kept = [blocks_for(window) if window else None for window in windows] or [None]
        self.groups = len(self.kept)
        self.windowed_groups = self.groups - self.kept.count(None)

    def first_blocks(self, block: int) -> list[int]:
        """The oldest block of each group that a token in this block may attend to."""
        return [max(block - kept, 0) if kept else 0 for kept in self.kept]

    def held_tokens(self, tokens: float) -> float:
        """The tokens of a pool that an answer holds when it has reached this length."""
        if not self.windowed_groups:
            return tokens
        held = (min(tokens, (kept + 1) * BLOCK_TOKENS) if kept else tokens for kept in self.kept)
        return sum(held) / self.groups

    def peak_blocks(self, tokens: int) -> int:
        """The smallest pool that a request of this length can run in."""
        blocks = blocks_for(tokens)
        return sum(min(blocks, rolling_blocks(kept)) if kept else blocks for kept in self.kept)

    def peak_tokens(self, tokens: int) -> int:
        return math.ceil(self.peak_blocks(tokens) / self.groups) * BLOCK_TOKENS

    def longest_request(self, pool_tokens: int, most_tokens: int) -> int:
        """The most tokens, up to `most_tokens`, that a request can have in a pool of this size."""
        lengths = range(1, most_tokens + 1)
        return bisect_right(lengths, self.pool_blocks(pool_tokens), key=self.peak_blocks)

    def pool_tokens(self, pool_blocks: int) -> int:
        return pool_blocks // self.groups * BLOCK_TOKENS

    def pool_blocks(self, pool_tokens: int) -> int:
        return blocks_for(pool_tokens) * self.groups


def rolling_blocks(kept: int) -> int:
    """The fewest blocks that a windowed group computes a long prompt in: its window and a chunk."""
    return kept + 1 + min(kept, MIN_CHUNK_BLOCKS)


class Place(NamedTuple):
    """Where a layer of the model keeps its KV."""

    group: int  # Whose block table it reads.
    pool_layer: int  # Its index along the pool's first axis.


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheSpec:
    """The groups of a model's layers, and the size of its KV."""

    windows: tuple[Window, ...]  # By group, the widest first.
    places: tuple[Place, ...]  # By layer.
    block_bytes: int  # Of one block in one layer.

    @classmethod
    def of(cls, layer_windows: Sequence[Window], block_bytes: int) -> Self:
        by_window: dict[Window, list[int]] = defaultdict(list)
        for layer, window in enumerate(layer_windows):
            by_window[window].append(layer)
        widest_first = sorted(by_window, key=lambda window: window or math.inf, reverse=True)
        size = _group_size([len(by_window[window]) for window in widest_first])

        windows: list[Window] = []
        places = {}
        for window in widest_first:
            groups = math.ceil(len(by_window[window]) / size)
            # Dealt out in turn, so that the pool's layers are finished, and can be sent, in order.
            for index, layer in enumerate(by_window[window]):
                places[layer] = Place(len(windows) + index % groups, index // groups)
            windows += [window] * groups
        in_order = tuple(places[layer] for layer in sorted(places))
        return cls(windows=tuple(windows), places=in_order, block_bytes=block_bytes)

    @property
    def footprint(self) -> KVFootprint:
        return KVFootprint(self.windows)

    @property
    def pool_layers(self) -> int:
        return 1 + max(place.pool_layer for place in self.places)

    @property
    def pool_block_bytes(self) -> int:
        """The memory that each block adds to a pool."""
        return self.pool_layers * self.block_bytes


def cache_spec(model: ModelSpec, element_bytes: int, *, frees_windows: bool = True) -> CacheSpec:
    """Without `frees_windows`, all layers are in one full group."""
    windows = [attention.window for attention in model.attentions]
    block_bytes = BLOCK_TOKENS * model.head_shape.kv_elements * element_bytes
    return CacheSpec.of(windows if frees_windows else [None] * len(windows), block_bytes)


def _group_size(counts: list[int]) -> int:
    """The most layers that a group can have, given how many there are of each kind.

    The first kind holds the most KV, so its groups are never padded.
    """
    return max(
        size
        for size in range(1, counts[0] + 1)
        if counts[0] % size == 0
        and sum(-count % size for count in counts) <= MAX_PADDING * sum(counts)
    )
