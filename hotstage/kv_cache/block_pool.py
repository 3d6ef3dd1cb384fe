"""Which blocks are free, held or cached. Their contents are in the engine's memory."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile

from hotstage.kv_cache.hashes import BlockHash


class BlockPool:
    """Counts references to blocks. Sequences, leases and pulls each hold their own.

    A cached block can be found by its group and hash, even once nobody holds it. It then counts as
    free, but is given out again only when no blank block is left.
    """

    def __init__(self, total: int, groups: int) -> None:
        self.references: dict[int, int] = {}  # Of each block that is held.
        self._blank = list(reversed(range(total)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Cached and free; oldest first.
        self._by_hash: list[dict[BlockHash, int]] = [{} for _ in range(groups)]
        self._hashes: dict[int, tuple[int, BlockHash]] = {}

    def allocate(self, count: int) -> list[int]:
        blocks = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        self.references.update(dict.fromkeys(blocks, 1))
        return blocks

    def retain(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block in self.references:
                self.references[block] += 1
            else:
                del self._idle[block]
                self.references[block] = 1

    def release(self, blocks: Iterable[int]) -> None:
        """Drops a reference to each block. Cached ones will be evicted in the order given."""
        for block in blocks:
            self.references[block] -= 1
            if self.references[block] > 0:
                continue
            del self.references[block]
            if block in self._hashes:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def cache(self, block: int, group: int, block_hash: BlockHash) -> None:
        """Files the block under its hash. It must be whole before any later step reads it."""
        if block_hash not in self._by_hash[group]:
            self._by_hash[group][block_hash] = block
            self._hashes[block] = group, block_hash

    def find(self, group: int, hashes: Iterable[BlockHash]) -> list[int]:
        """The cached blocks with these hashes, up to the first that is missing."""
        known = self._by_hash[group]
        return [known[one] for one in takewhile(known.__contains__, hashes)]

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        group, block_hash = self._hashes.pop(block)
        del self._by_hash[group][block_hash]
        return block
