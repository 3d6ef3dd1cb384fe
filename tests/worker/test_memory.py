"""The class governs KV blocks and hand-offs too."""

import pytest

from hotstage.decode_workers import importer
from hotstage.protos.worker_pb2 import Sampling
from hotstage.scheduler.sequence import Stage
from hotstage.tools.sim.scripted import NoopEngine
from tests.support.timed import ask, chat_policy, flood, one_worker, stop, two_workers, wait_for


def preemptions(cluster):
    return cluster.decode[0].core.scheduler.load().preemptions


def test_a_chat_that_finds_the_pool_full_takes_blocks_from_batch():
    cluster = one_worker(chat_policy(), kv_blocks=100)
    backlog = flood(cluster, 30, prompt_tokens=150, max_tokens=100)
    cluster.run_until(lambda: cluster.decode[0].core.cache.free_blocks < 20)
    chat = ask(cluster, 350, 10)
    wait_for(cluster, chat)
    assert chat.record.is_good
    assert preemptions(cluster) > 0
    wait_for(cluster, *backlog)
    assert {len(caller.tokens) for caller in backlog} == {100}
    stop(cluster)


def test_batch_does_not_thrash_when_chats_keep_coming():
    cluster = one_worker(chat_policy(), kv_blocks=100)
    backlog = flood(cluster, 100, prompt_tokens=150, max_tokens=100)
    for _ in range(40):
        cluster.run_for(1.5)
        chat = ask(cluster, 350, 3)
        wait_for(cluster, chat)
        assert chat.record.is_good
    assert preemptions(cluster) < 20
    assert sum(bool(caller.outcome) for caller in backlog) > 30
    stop(cluster)


def test_max_kv_share_bounds_a_classs_blocks():
    def most_blocks(share):
        cluster = one_worker(
            chat_policy(batch=f"batching: {{max_kv_share: {share}}}"), kv_blocks=200
        )
        backlog, used = flood(cluster, 40, prompt_tokens=100, max_tokens=100), [0]
        cluster.run_until(
            lambda: used.append(cluster.decode[0].core.cache.used_blocks) or backlog[-1].outcome
        )
        return max(used)

    assert 40 < most_blocks(0.3) <= 63 < 150 < most_blocks(1)


def test_learned_answer_lengths_keep_a_pool_from_overfilling():
    cluster = one_worker(chat_policy(), kv_blocks=200)

    def wave():
        before = preemptions(cluster)
        request = {"stop_ids": (NoopEngine.eos_id,), "sampling": Sampling(seed=20 + 500)}
        wait_for(cluster, *flood(cluster, 20, prompt_tokens=20, max_tokens=3000, **request))
        return preemptions(cluster) - before

    assert wave() > 5
    assert 450 < cluster.router.dispatcher.lengths.typical("batch") <= 500
    assert wave() <= 2
    stop(cluster)


def test_batch_pulls_take_turns_on_the_link_while_chat_pulls_do_not(monkeypatch):
    monkeypatch.setattr(importer, "MAX_PULLING_TOKENS", 8)

    def most_pulls(route):
        cluster = two_workers(chat_policy(), "split")
        callers, counts = flood(cluster, 6, prompt_tokens=8, route=route), [0]
        sequences = cluster.decode[0].core.scheduler.sequences.values()
        cluster.run_until(
            lambda: (
                counts.append(sum(s.stage is Stage.PULLING for s in sequences))
                or all(caller.outcome for caller in callers)
            )
        )
        return max(counts)

    assert most_pulls("batch") == 1 < most_pulls("interactive")


@pytest.mark.parametrize(
    ("limit", "kv_blocks"), [("max_batch_size: 3", 4096), ("max_batch_size: auto", 55)]
)
def test_a_light_tenant_does_not_wait_for_places_or_blocks_that_a_flood_holds(limit, kv_blocks):
    the_policy = chat_policy(interactive=f"on_overload: queue, batching: {{{limit}}}")
    cluster = one_worker(the_policy, kv_blocks=kv_blocks)
    flood(cluster, 20, prompt_tokens=150, max_tokens=250, route="interactive", tenant="flood")
    cluster.run_for(4)
    wait_for(cluster, light := ask(cluster, 200, tenant="light"))
    assert light.record.is_good
    assert preemptions(cluster) > 0
    stop(cluster)
