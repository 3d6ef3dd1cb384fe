"""The headline claims, in simulation."""

from dataclasses import replace

import pytest

from benchmarks.trial import Setting, run_simulated
from hotstage.config.policy.types import Slo
from hotstage.tools.load.mixes import CHAT, DOCUMENTS, HEAVY_TAILED
from hotstage.tools.sim.traffic import simulate
from tests.support.timed import CPU, chat_policy, two_workers

SLO = Slo(ttft_s=1.3, ttft_per_1k_tokens_s=3.3, tpot_s=0.11, max_gap_s=0.8)
MIXES = pytest.mark.parametrize("mix", [CHAT, DOCUMENTS, HEAVY_TAILED], ids=["chat", "doc", "tail"])


def good(mix, load, setting):
    calls = mix.calls(load * mix.capacity(CPU, workers=2), seconds=50, seed=0)
    replies = run_simulated(setting, SLO, calls, CPU)
    return sum(reply.is_good(SLO) for reply in replies if reply.call.at_s > 8)


@MIXES
def test_auto_matches_the_best_fixed_limits(mix):
    grid = [
        Setting(max_batch_size=size, max_batch_tokens=tokens, knows_targets=knows)
        for size, tokens, knows in [(16, 32, True), (32, 64, True), (64, 512, False)]
    ]
    assert good(mix, 0.9, Setting()) >= 0.95 * max(good(mix, 0.9, setting) for setting in grid)


@MIXES
def test_goodput_holds_at_three_times_capacity(mix):
    assert good(mix, 3, Setting()) >= 0.9 * max(good(mix, load, Setting()) for load in (1, 1.5))


def test_chat_stays_good_under_a_flood_which_gets_all_the_rest():
    cluster = two_workers(chat_policy())
    chats = CHAT.calls(rate=0.4 * CHAT.capacity(CPU, workers=2), seconds=60, seed=0)
    backlog = [replace(call, route="batch") for call in DOCUMENTS.calls(100, seconds=1, seed=1)]
    replies = simulate(cluster, chats + backlog)
    slo = cluster.policy.classes["interactive"].slo
    assert sum(reply.is_good(slo) for reply in replies[: len(chats)]) >= 0.98 * len(chats)
    for worker in cluster.prefill + cluster.decode:
        assert worker.busy_s > 0.93 * cluster.clock.now
