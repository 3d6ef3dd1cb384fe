"""Stories of workers that start: they shake hands with their peers, and requests wait for them."""

from dataclasses import replace

import pytest

from hotstage.config.policy.types import Policy, built_in_classes
from hotstage.protos.worker_pb2 import Handshake
from hotstage.router.control.events import Ticked
from hotstage.router.control.handshakes import HANDSHAKE_TIMEOUT_S, RETRY_INTERVAL_S
from hotstage.router.control.starts import MAX_FAILED_STARTS, NO_WORKER_TIMEOUT_S, START_LIMIT_S
from hotstage.router.errors import ErrorKind
from tests.support import faults
from tests.support.scenarios import finish, prompt
from tests.support.toy import ToyCluster, ToyEngine


def cluster_without_workers(**options):
    """Returns a cluster whose only worker has just died, and the caller it was answering."""
    cluster = ToyCluster(prefill=0, **options)
    caller = cluster.submit(prompt(40), max_tokens=50)
    cluster.run_until(lambda: caller.tokens)
    cluster.decode[0].kill()
    cluster.run_until(lambda: not cluster.router.workers)
    return cluster, caller


def test_open_and_new_requests_wait_for_a_replacement_that_takes_ten_minutes():
    cluster, stream = cluster_without_workers()
    before_it_starts = cluster.submit(prompt(30, 100))
    cluster.run_for(5)
    faults.start_slowly(cluster, "decode", 600)
    cluster.run_for(300)
    assert cluster.router.outage == "No worker is running, and one is still starting"
    chat, job = cluster.submit(prompt(30, 200)), cluster.submit(prompt(30, 300), route="batch")
    impatient = cluster.submit(prompt(30, 400))
    cluster.cancel(impatient)
    finish(cluster)
    assert {one.outcome for one in (stream, before_it_starts, chat, job)} == {"length"}
    assert (impatient.outcome, impatient.tokens) == ("cancelled", [])
    assert not cluster.router.starts.under_way


@pytest.mark.parametrize(
    ("loads_for_s", "limit_s", "cause"),
    [
        (None, NO_WORKER_TIMEOUT_S, "No worker is running. "),
        (2 * START_LIMIT_S, START_LIMIT_S, "No worker is running, and one is still starting. "),
    ],
)
def test_the_wait_has_a_bound(loads_for_s, limit_s, cause):
    cluster, caller = cluster_without_workers()
    lost_at = cluster.clock.now
    if loads_for_s:
        faults.start_slowly(cluster, "decode", loads_for_s)
    cluster.run_until(lambda: caller.outcome)
    assert cluster.clock.now == pytest.approx(lost_at + limit_s)
    late = cluster.submit(prompt(10))
    for failed in (caller, late):
        assert failed.error.kind is ErrorKind.UNAVAILABLE
        assert str(failed.error).startswith(cause)
    finish(cluster)


@pytest.mark.parametrize("failures", [MAX_FAILED_STARTS - 1, MAX_FAILED_STARTS])
def test_starts_that_fail_blame_no_request_and_several_end_the_wait(failures):
    cluster, caller = cluster_without_workers()
    for _ in range(failures):
        faults.start_slowly(cluster, "decode", 100, fails=True)
        cluster.run_for(101)
    faults.start_slowly(cluster, "decode", 100)
    finish(cluster)
    if failures < MAX_FAILED_STARTS:
        assert caller.outcome == "length"
    else:
        assert "3 in a row have failed to start" in str(caller.error)
    assert cluster.router.failure_counts.workers_lost == 1
    assert sum("stopped before it could serve" in line for line in cluster.warnings) == failures


def test_no_more_requests_wait_than_their_class_allows():
    classes = built_in_classes()
    classes["interactive"] = replace(classes["interactive"], max_requests=3)
    cluster, _ = cluster_without_workers(policy=Policy(classes=classes))
    faults.start_slowly(cluster, "decode", 100)
    callers = [cluster.submit(prompt(10, first)) for first in range(3)]
    finish(cluster)
    assert [caller.outcome for caller in callers] == ["length", "length", "refused"]


def test_a_newcomer_serves_only_once_it_and_its_peers_have_proven_their_hand_offs():
    cluster = ToyCluster(decode=0)
    cluster.fabric.handshake_s = 5
    newcomer = cluster.add_worker("decode")
    cluster.run_for(1)
    early = cluster.submit(prompt(40))
    cluster.run_for(1)
    assert (early.outcome, newcomer.steps) == ("length", [])
    assert list(cluster.router.starts.under_way) == [newcomer.id]
    cluster.run_until(lambda: newcomer.id in cluster.router.workers)
    assert cluster.prefill[0].core.consumer.proven_producers == {newcomer.id}
    late = cluster.submit(prompt(40, 100))
    finish(cluster)
    assert late.record.path == "split"


@pytest.mark.parametrize("peer_is", ["dead", "mute"])
def test_a_peer_that_never_answers_does_not_block_a_start(peer_is):
    cluster = ToyCluster(decode=0)
    cluster.prefill[0].freeze()
    newcomer = cluster.add_worker("decode")
    cluster.run_for(1)
    assert newcomer.id not in cluster.router.workers
    if peer_is == "dead":
        cluster.prefill[0].kill()
        cluster.run_for(0.01)
    else:
        cluster.run_for(HANDSHAKE_TIMEOUT_S)
        cluster.dispatch(Ticked())
    assert newcomer.id in cluster.router.workers


@pytest.mark.parametrize("is_final", [True, False])
def test_a_pair_that_fails_its_proof_is_not_used_until_one_passes(is_final):
    cluster = ToyCluster(decode=0)
    failed = Handshake(producer_id="prefill-0", failure="the cause", is_final=is_final)
    cluster.fabric.failed_handshakes["decode-1", "prefill-0"] = failed
    cluster.add_worker("decode")
    cluster.run_until_idle()
    first = cluster.submit(prompt(40))
    finish(cluster)
    assert (first.outcome, cluster.fabric.transfers) == ("length", [])
    (warning,) = cluster.warnings
    assert warning.startswith("decode-1 takes no KV from prefill-0: the cause")

    cluster.fabric.failed_handshakes.clear()
    cluster.run_for(RETRY_INTERVAL_S)
    cluster.dispatch(Ticked())
    cluster.run_until_idle()
    second = cluster.submit(prompt(40, 100))
    finish(cluster)
    assert second.record.path == ("colocated" if is_final else "split")


def test_kv_goes_to_no_worker_of_another_layout_even_in_a_drain():
    cluster = ToyCluster(decode=0)
    caller = cluster.submit(prompt(40), max_tokens=200)
    engine = ToyEngine(256)
    engine.kv.layout = replace(engine.kv.layout, contents="another model")
    stranger = cluster.add_worker("decode", engine)
    cluster.run_until(lambda: caller.tokens and stranger.id in cluster.router.workers)
    other = cluster.submit(prompt(40, 100))
    cluster.run_until(lambda: other.outcome)
    cluster.drain(cluster.prefill[0])
    finish(cluster)
    assert (caller.outcome, other.outcome, cluster.fabric.transfers) == ("length", "length", [])
    assert caller.record.workers == ["prefill-0", stranger.id]
