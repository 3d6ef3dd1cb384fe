"""Which prefixes a worker is likely to hold, going by what this router has had it compute.

It steers placement and forecasts only. The worker looks in its own pool, so a wrong guess costs
time and nothing else.
"""

from bisect import bisect_left
from collections import OrderedDict

from hotstage.kv_cache.hashes import BlockHash
from hotstage.kv_cache.spec import BLOCK_TOKENS


class CacheGuess:
    def __init__(self) -> None:
        self.digests: OrderedDict[BlockHash, None] = OrderedDict()  # In the order of eviction.

    def note(self, prefix: list[BlockHash], pool_blocks: int) -> None:
        for digest in reversed(prefix):
            self.digests[digest] = None
            self.digests.move_to_end(digest)
        while len(self.digests) > pool_blocks:
            self.digests.popitem(last=False)

    def tokens_of(self, prefix: list[BlockHash]) -> int:
        return bisect_left(prefix, True, key=lambda one: one not in self.digests) * BLOCK_TOKENS
