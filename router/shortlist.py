"""Which workers a request is forecast on.

In a small pool, all of them. In a large one, a few at random and those that have most of its
prompt: the best of a few spreads load almost as evenly, and takes no longer as the fleet grows.
"""

import random
from collections import defaultdict
from collections.abc import Iterable

from hotstage.core.blocks import Digest
from hotstage.router.ledger import WorkerRecord

SMALL_POOL = 8
DRAWN = 3  # From a large pool.
HOLDERS = 2


class Shortlist:
    def __init__(self, workers: Iterable[WorkerRecord]) -> None:
        self._workers = list(workers)
        self._members = set(self._workers)
        self._pools: defaultdict[str, list[WorkerRecord]] = defaultdict(list)
        for worker in self._workers:
            self._pools[worker.identity.role].append(worker)
        self._is_small = all(len(pool) <= SMALL_POOL for pool in self._pools.values())
        self._random = random.Random(0)

    def __contains__(self, worker: WorkerRecord) -> bool:
        return worker in self._members

    def draw(self, besides: Iterable[WorkerRecord] = ()) -> list[WorkerRecord]:
        if self._is_small:
            return self._workers
        drawn = list(besides)
        for pool in self._pools.values():
            drawn += pool if len(pool) <= SMALL_POOL else self._random.sample(pool, DRAWN)
        return list(dict.fromkeys(drawn))

    def holders(self, prefix: list[Digest]) -> list[WorkerRecord]:
        """Workers that may have some of it cached."""
        if self._is_small:
            return self._workers
        best: list[WorkerRecord] = []
        blocks = 1
        while blocks <= len(prefix):
            digest = prefix[blocks - 1]
            holders = [worker for worker in best or self._workers if digest in worker.cache.digests]
            if not holders:
                break
            best, blocks = holders, 2 * blocks
        return self._random.sample(best, min(len(best), HOLDERS))
