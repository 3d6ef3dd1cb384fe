"""Who holds which KV blocks. The blocks' contents are the engine's business."""

from collections.abc import Iterable

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def stem_tokens(prompt_tokens: int) -> int:
    """What choices can share: whole blocks, short of the last token, whose logits each needs."""
    return (prompt_tokens - 1) // BLOCK_TOKENS * BLOCK_TOKENS


class BlockPool:
    """Counts references to blocks. Sequences, leases and pulls each hold their own."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._references: dict[int, int] = {}
        # A stack: reusing the last block freed leaves most of a quiet pool's memory untouched.
        self._free = list(reversed(range(total)))

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def used(self) -> int:
        return len(self._references)

    def allocate(self, count: int) -> list[int]:
        blocks = [self._free.pop() for _ in range(count)]
        self._references.update(dict.fromkeys(blocks, 1))
        return blocks

    def retain(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._references[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._references[block] -= 1
            if self._references[block] == 0:
                del self._references[block]
                self._free.append(block)
