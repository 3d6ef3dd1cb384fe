"""After any storm every request has ended once, with the right tokens, and nothing is held.

HOTSTAGE_TEST_SEEDS=FIRST:END chooses other seeds, or replays one.
"""

import os

import pytest

from hotstage.kv_cache.manager import KVCacheManager
from hotstage.kv_transfer.handoff import Consumer, Producer
from hotstage.router.control.attempts import Attempts
from hotstage.router.control.migration import Migrator
from hotstage.worker.core import WorkerCore
from tests.support.storms import Storm

SEEDS = range(*map(int, os.environ.get("HOTSTAGE_TEST_SEEDS", "0:200").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_storm_changes_nothing_but_timing(seed):
    Storm(seed).run()


@pytest.mark.parametrize("seed", [7312, 9611])
def test_evicting_a_sequence_whose_blocks_are_shared_does_not_go_round_in_circles(seed):
    Storm(seed).run()


def test_a_seed_replays_to_the_microsecond():
    first, second = (Storm(3).run().callers.values() for _ in range(2))
    assert [caller.times for caller in first] == [caller.times for caller in second]


def offer_blocks_in_reverse(self, sequence, key, honest=WorkerCore._offer_whole_blocks):
    sequence.table.block_ids[0].reverse()
    honest(self, sequence, key)
    sequence.table.block_ids[0].reverse()


def import_in_reverse(self, table, tokens, honest=KVCacheManager.import_blocks):
    manifest = honest(self, table, tokens)
    manifest.extents[0].block_ids.reverse()
    return manifest


BUGS = {
    "a lost router's work is kept": (WorkerCore, "_drop_work_of", lambda self, router: None),
    "a move's lease is never ended": (Migrator, "release", lambda self, migration: None),
    "a failed pull keeps its blocks": (Consumer, "end", lambda self, key: self.pulls.pop(key)),
    "a dropped request is forgotten": (Attempts, "_note_failure", lambda *_: None),
    "a stale attempt is believed": (
        Attempts,
        "_current",
        lambda self, request_id, attempt: self.requests.get(request_id),
    ),
    "a move takes the wrong blocks": (WorkerCore, "_offer_whole_blocks", offer_blocks_in_reverse),
    "a cancelled read's blocks are never freed": (Producer, "end_read", lambda self, read_id: None),
    "a pull fills its blocks in the wrong order": (
        KVCacheManager,
        "import_blocks",
        import_in_reverse,
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    def run_storms():
        for seed in range(200):
            Storm(seed).run()

    monkeypatch.setattr(*BUGS[bug])
    monkeypatch.setattr("hotstage.tools.sim.cluster.MAX_TICKS", 50_000)
    with pytest.raises((AssertionError, KeyError)):
        run_storms()
