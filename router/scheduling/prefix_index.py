"""Which prefixes each worker is likely to hold, going by what this router has had it compute.

Only placement and forecasts use these estimates. A worker looks in its own pool, so a wrong
estimate costs time and nothing else.
"""

from bisect import bisect_left
from collections import OrderedDict

from hotstage.kv_cache.hashes import BlockHash
from hotstage.kv_cache.spec import BLOCK_TOKENS

WORKERS_PER_HASH = 2
MAX_INDEXED_HASHES = 1 << 18


class CachedPrefixes:
    """A model of one worker's prefix cache: the same size, and the same order of eviction."""

    def __init__(self) -> None:
        self._hashes: OrderedDict[BlockHash, None] = OrderedDict()

    def note(self, prefix: list[BlockHash], pool_tokens: int) -> None:
        """Records a computed prefix, and evicts the oldest hashes.

        This prefix is kept whole even if it exceeds the pool, since a windowed model can resume it.
        """
        for block_hash in reversed(prefix):
            self._hashes[block_hash] = None
            self._hashes.move_to_end(block_hash)
        while len(self._hashes) > max(pool_tokens // BLOCK_TOKENS, len(prefix)):
            self._hashes.popitem(last=False)

    def tokens_of(self, prefix: list[BlockHash]) -> int:
        """Returns how many of the prefix's first tokens are likely to be cached."""
        return bisect_left(prefix, True, key=lambda one: one not in self._hashes) * BLOCK_TOKENS


class PrefixIndex:
    """Finds the workers that have a prefix, in a fleet too large to check each of them.

    It keeps who last computed the 1st, 2nd, 4th, 8th and so on block of each recent sequence.
    """

    def __init__(self) -> None:
        self._worker_ids: OrderedDict[BlockHash, list[str]] = OrderedDict()

    def note(self, prefix: list[BlockHash], worker_id: str) -> None:
        for block_hash in _indexed(prefix):
            others = [other for other in self._worker_ids.pop(block_hash, ()) if other != worker_id]
            self._worker_ids[block_hash] = [worker_id, *others][:WORKERS_PER_HASH]
        while len(self._worker_ids) > MAX_INDEXED_HASHES:
            self._worker_ids.popitem(last=False)

    def worker_ids(self, prefix: list[BlockHash]) -> list[str]:
        """Returns the workers that have the furthest indexed block of this prefix."""
        known = filter(None, map(self._worker_ids.get, reversed(_indexed(prefix))))
        return next(known, [])


def _indexed(prefix: list[BlockHash]) -> list[BlockHash]:
    return [prefix[2**power - 1] for power in range(len(prefix).bit_length())]
