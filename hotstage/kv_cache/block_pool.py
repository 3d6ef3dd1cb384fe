"""Who holds which KV blocks, and which prefixes they hold. Their contents are the engine's."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile

BLOCK_TOKENS = 16
BlockHash = bytes  # Names a block's tokens, and all the tokens before them.


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def reusable_blocks(tokens: int) -> int:
    """Whole blocks, short of the last token: that one must be computed, for its logits."""
    return (tokens - 1) // BLOCK_TOKENS


class BlockPool:
    """Counts references to blocks. Sequences, leases and pulls each hold their own.

    A published block can be found by its digest, even once nobody holds it. It then counts as
    free, but is given out again only when no blank block is left.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self._references: dict[int, int] = {}
        self._blank = list(reversed(range(total)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Published and free; oldest first.
        self._by_digest: dict[BlockHash, int] = {}
        self._digests: dict[int, BlockHash] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def used(self) -> int:
        return len(self._references)

    def is_held(self, block: int) -> bool:
        return block in self._references

    def references(self, block: int) -> int:
        return self._references[block]

    def allocate(self, count: int) -> list[int]:
        blocks = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        self._references.update(dict.fromkeys(blocks, 1))
        return blocks

    def retain(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block in self._references:
                self._references[block] += 1
            else:
                del self._idle[block]
                self._references[block] = 1

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # A prefix's end is no use without its start, so goes first.
            self._references[block] -= 1
            if self._references[block] > 0:
                continue
            del self._references[block]
            if block in self._digests:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def publish(self, block: int, digest: BlockHash) -> None:
        """The block is whole, or will be before any step that is submitted from now on."""
        if digest not in self._by_digest:
            self._by_digest[digest] = block
            self._digests[block] = digest

    def find(self, digests: Iterable[BlockHash]) -> list[int]:
        """The blocks of the longest prefix that is here."""
        known = self._by_digest
        return [known[digest] for digest in takewhile(known.__contains__, digests)]

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_digest[self._digests.pop(block)]
        return block
