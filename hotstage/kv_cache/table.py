"""The handles that sequences and transfers hold on blocks. Only the cache manager changes them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from hotstage.kv_cache.hashes import BlockHashes
from hotstage.kv_cache.spec import BLOCK_TOKENS, reusable_blocks


class Extent(NamedTuple):
    """Consecutive blocks of one sequence in one group."""

    first: int  # The index of the first of them within the sequence.
    block_ids: list[int]


@dataclass(frozen=True, slots=True)
class Manifest:
    """The blocks that one transfer reads or writes. Both ends list them in the same order."""

    extents: list[Extent]  # By group.
    cached_blocks: int = 0  # The sequence's first so many are left out: the consumer has them.

    def __len__(self) -> int:
        return sum(len(extent.block_ids) for extent in self.extents)

    @property
    def block_ids(self) -> list[int]:
        return [block for extent in self.extents for block in extent.block_ids]

    def without(self, cached_blocks: int) -> Self:
        extents = [
            Extent(max(first, cached_blocks), block_ids[max(cached_blocks - first, 0) :])
            for first, block_ids in self.extents
        ]
        return type(self)(extents, cached_blocks)


class BlockTable:
    """One sequence's blocks, in a list for each group that is indexed by position.

    A list only ever grows, since a step in flight may be reading it. Its entries before the group's
    window are stale: the sequence does not hold those blocks, and no kernel reads them.
    """

    def __init__(self, scope: str, token_ids: list[int], max_tokens: int) -> None:
        """`token_ids` is the sequence's own list. It needs KV for `max_tokens` at most."""
        self.token_ids = token_ids
        self.max_tokens = max_tokens
        self.hashes = BlockHashes(scope, token_ids)
        self.block_ids: list[list[int]] = []  # Empty while it holds no blocks.
        self.firsts: list[int] = []  # By group: the index of the first block that it holds.
        self.capacity = 0  # Tokens up to this position have blocks in every group.
        self.cached_blocks = 0  # So many of its first blocks were found in the cache or put there.
        # What the last `match_prefix` was asked, and what it found.
        self.wanted_tokens = 0
        self.is_pull = False
        self.borrowed: list[int] = []  # By group: the blocks found that others were holding.

    @property
    def held_blocks(self) -> int:
        return sum(map(len, self.block_ids)) - sum(self.firsts)

    @property
    def oldest_token(self) -> int:
        """The first position that still has a block in the widest group."""
        return self.firsts[0] * BLOCK_TOKENS

    def room(self, computed: int) -> int:
        """The most tokens that its next chunk may have. With none left, it may grow by a block."""
        return self.capacity - computed or BLOCK_TOKENS

    def will_cache_for(self, waiting: "BlockTable", computed: int) -> bool:
        """Whether its sequence has yet to compute the first block that the waiting one lacks."""
        blocks = waiting.cached_blocks + 1
        if blocks > reusable_blocks(waiting.wanted_tokens):
            return False
        is_to_come = computed < blocks * BLOCK_TOKENS <= len(self.token_ids)
        return is_to_come and self.hashes.up_to(blocks)[-1] == waiting.hashes.up_to(blocks)[-1]
