"""Which workers a request is forecast on.

In a small pool, all of them. In a large one, a few at random and those that have most of its
prompt: the best of a few spreads load almost as evenly, and takes no longer as the fleet grows.
"""

import random
from collections import OrderedDict, defaultdict
from collections.abc import Iterable

from hotstage.kv_cache.hashes import BlockHash
from hotstage.router.scheduling.ledger import WorkerRecord

SMALL_POOL = 8
DRAWN = 3  # From a large pool.
PRODUCERS = 2
MAX_LANDMARKS = 1 << 18


class PrefixIndex:
    """Who last computed the 1st, 2nd, 4th and so on block of each recent sequence."""

    def __init__(self) -> None:
        self._producers: OrderedDict[BlockHash, list[str]] = OrderedDict()  # Workers' ids.

    def note(self, prefix: list[BlockHash], worker_id: str) -> None:
        for digest in _landmarks_of(prefix):
            others = [other for other in self._producers.pop(digest, ()) if other != worker_id]
            self._producers[digest] = [worker_id, *others][:PRODUCERS]
        while len(self._producers) > MAX_LANDMARKS:
            self._producers.popitem(last=False)

    def producers(self, prefix: list[BlockHash]) -> list[str]:
        """Of the furthest one that anybody has."""
        known = filter(None, map(self._producers.get, reversed(_landmarks_of(prefix))))
        return next(known, [])


def _landmarks_of(prefix: list[BlockHash]) -> list[BlockHash]:
    return [prefix[2**power - 1] for power in range(len(prefix).bit_length())]


class Shortlist:
    def __init__(self, workers: Iterable[WorkerRecord], landmarks: PrefixIndex) -> None:
        self._landmarks = landmarks
        self._workers = list(workers)
        self._by_id = {worker.identity.id: worker for worker in self._workers}
        self._pools: defaultdict[str, list[WorkerRecord]] = defaultdict(list)
        for worker in self._workers:
            self._pools[worker.identity.role].append(worker)
        self._is_small = all(len(pool) <= SMALL_POOL for pool in self._pools.values())
        self._random = random.Random(0)

    def __contains__(self, worker: WorkerRecord) -> bool:
        return self._by_id.get(worker.identity.id) is worker

    def note(self, prefix: list[BlockHash], worker: WorkerRecord) -> None:
        worker.cache.note(prefix, worker.load.kv_blocks_total)
        if not self._is_small:
            self._landmarks.note(prefix, worker.identity.id)

    def draw(self, besides: Iterable[WorkerRecord] = ()) -> list[WorkerRecord]:
        if self._is_small:
            return self._workers
        drawn = list(besides)
        for pool in self._pools.values():
            drawn += pool if len(pool) <= SMALL_POOL else self._random.sample(pool, DRAWN)
        return list(dict.fromkeys(drawn))

    def producers(self, prefix: list[BlockHash]) -> list[WorkerRecord]:
        """Workers that may have some of it cached."""
        if self._is_small:
            return self._workers
        return [self._by_id[one] for one in self._landmarks.producers(prefix) if one in self._by_id]
