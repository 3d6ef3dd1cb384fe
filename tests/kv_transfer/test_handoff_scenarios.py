import pytest

from hotstage.config.policy.types import Batching
from hotstage.kv_transfer.handoff import LeaseState
from hotstage.scheduler.sequence import Stage
from hotstage.worker.events import RouterLeft
from tests.support.scenarios import finish, lanes, pools, prompt, stage_of, tokens_in
from tests.support.toy import LAYOUT, ToyCluster, ToyText, next_token


def lease_state(cluster):
    leases = cluster.prefill[0].core.producer.leases.values()
    return next((lease.state for lease in leases), None)


def test_the_prompt_is_computed_on_one_worker_and_decoded_on_another():
    cluster = ToyCluster()
    cluster.submit(prompt(40), max_tokens=6)
    finish(cluster)
    assert [tokens_in(step) for step in cluster.prefill[0].steps] == [40]
    assert [tokens_in(step) for step in cluster.decode[0].steps] == [1] * 5
    assert cluster.router.transfer_bytes == {"sim": LAYOUT.size_bytes(blocks=3)}


def test_layers_are_sent_while_the_step_is_still_running():
    cluster = ToyCluster()
    caller = cluster.submit(prompt(200))
    leases = cluster.prefill[0].core.producer.leases
    cluster.run_until(lambda: any(lease.layers_stored for lease in leases.values()))
    assert lease_state(cluster) is LeaseState.SENDING
    assert stage_of(caller, cluster.prefill[0]) is Stage.RUNNING
    finish(cluster)


def test_colocated_workers_never_hand_off_and_share_the_load():
    cluster = ToyCluster(placement="colocated")
    for first in range(4):
        cluster.submit(prompt(20, first))
    finish(cluster)
    assert not cluster.fabric.transfers
    assert [max(len(s.spans) for s in w.steps) for w in cluster.prefill + cluster.decode] == [2, 2]


def test_work_is_spread_over_both_pools():
    cluster = ToyCluster(prefill=2, decode=3)
    for first in range(6):
        cluster.submit(prompt(20, first), max_tokens=30)
    finish(cluster)
    assert [sum(map(tokens_in, worker.steps)) for worker in cluster.prefill] == [60, 60]
    assert [sum(map(tokens_in, worker.steps)) for worker in cluster.decode] == [58, 58, 58]


def test_a_request_for_one_token_is_never_offered():
    cluster = ToyCluster()
    caller = cluster.submit(prompt(40), max_tokens=1)
    finish(cluster)
    assert (len(caller.tokens), caller.outcome) == (1, "length")
    assert not cluster.fabric.transfers


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("how", ["an EOS id", "a stop string"])
def test_a_request_that_stops_at_its_first_token_commits_nothing(how, seed):
    first = next_token(prompt(40))
    stop = {"stop_ids": (first,)} if how == "an EOS id" else {"text": ToyText(stop_at=first)}
    cluster = ToyCluster(seed=seed)
    caller = cluster.submit(prompt(40), **stop)
    finish(cluster)
    assert (caller.text, caller.outcome) == ("", "stop")
    assert cluster.fabric.transfers
    assert not cluster.router.transfers
    assert cluster.decode[0].steps == cluster.warnings == []


def test_blocks_outlive_a_cancel_until_the_step_and_the_copy_have_ended():
    cluster = ToyCluster()
    caller = cluster.submit(prompt(200))
    producer = cluster.prefill[0].core
    cluster.run_until(lambda: lease_state(cluster) is LeaseState.SENDING)

    cluster.cancel(caller)
    cluster.run_until(lambda: lease_state(cluster) is LeaseState.STOPPING)
    assert producer.cache.used_blocks == 13
    cluster.run_until(lambda: not producer.producer.leases)
    assert producer.cache.used_blocks == 13  # The step is still writing them.
    cluster.run_until(lambda: not producer.scheduler.in_flight)
    assert producer.cache.used_blocks == 0
    finish(cluster)


@pytest.mark.parametrize("placement", ["split", "colocated"])
def test_a_cancel_at_any_moment_stops_the_work_and_frees_every_block(placement):
    """The same story, cut short after each of its events in turn."""
    for events in range(1000):
        cluster = ToyCluster(placement=placement, policy=lanes(Batching(max_batch_tokens=30)))
        caller = cluster.submit(prompt(100), max_tokens=6)
        workers = cluster.prefill + cluster.decode
        for _ in range(events):
            cluster.clock.tick()
        if caller.outcome:
            break

        cluster.cancel(caller)
        cluster.run_for(0.002)  # The cancel has now arrived.
        submitted = [len(worker.steps) for worker in workers]
        cluster.run_until(
            lambda workers=workers: not any(w.core.scheduler.in_flight for w in workers)
        )
        cluster.run_for(0.005)
        assert [worker.core.cache.used_blocks for worker in workers] == [0, 0]
        finish(cluster)
        assert [len(worker.steps) for worker in workers] == submitted
    assert 20 < events < 999


def test_offers_wait_at_the_producer_while_the_decode_pool_is_full():
    cluster = ToyCluster(make_engine=pools(decode=8))
    callers = [cluster.submit(prompt(60, first), max_tokens=40) for first in range(3)]
    cluster.run_until(lambda: len(callers[0].tokens) == 20)
    assert len(cluster.prefill[0].core.producer.leases) == 2
    finish(cluster)
    assert cluster.router.transfers.total() == 3


def test_a_broken_transfer_is_recomputed():
    cluster = ToyCluster()
    caller = cluster.submit(prompt(200))
    cluster.run_until(lambda: lease_state(cluster) is LeaseState.SENDING)
    cluster.fabric.transfers[0].stop_read("the cable was cut")
    finish(cluster)
    assert caller.outcome == "length"
    assert not cluster.router.transfers
    assert "the cable was cut" in cluster.warnings[0]


def test_workers_drop_the_work_of_a_router_that_has_gone():
    cluster = ToyCluster(make_engine=pools(decode=8))
    callers = [cluster.submit(prompt(60, first), max_tokens=40) for first in range(3)]
    cluster.run_until(lambda: len(callers[0].tokens) == 20)
    for worker in cluster.prefill + cluster.decode:
        worker.dispatch(RouterLeft(0))
    cluster.run_until_idle()
    assert [worker.core.cache.used_blocks for worker in cluster.prefill + cluster.decode] == [0, 0]
    assert len(callers[0].tokens) < 25


def test_with_no_worker_left_requests_fail_rather_than_hang():
    cluster = ToyCluster()
    running = cluster.submit(prompt(20), max_tokens=50)
    cluster.run_until(lambda: len(running.tokens) == 5)
    cluster.prefill[0].kill()
    cluster.decode[0].kill()
    cluster.run_until_idle()
    late = cluster.submit(prompt(20))
    finish(cluster)
    assert running.outcome == late.outcome == "failed"
