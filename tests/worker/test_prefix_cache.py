"""KV that is computed once and used again. The toy model's answers show if it is the wrong KV."""

import pytest

from hotstage.config.policy.types import Policy, Workers
from tests.support.scenarios import finish, pools, prompt, tokens_computed
from tests.support.toy import LAYOUT, ToyCluster


def answered(cluster, prompt_ids, **request):
    caller = cluster.submit(prompt_ids, **request)
    finish(cluster)
    return caller


def cached_tokens(caller):
    return caller.tokens[0].cached_tokens


@pytest.mark.parametrize("placement", ["split", "adaptive", "colocated"])
def test_only_what_follows_a_common_prefix_is_computed(placement):
    cluster = ToyCluster(placement=placement)
    first = answered(cluster, prompt(330), max_tokens=1)
    second = answered(cluster, prompt(325) + prompt(5), max_tokens=1)
    assert (cached_tokens(first), cached_tokens(second)) == (0, 320)
    assert tokens_computed(cluster) == 330 + 10


def test_a_prompt_that_is_wholly_cached_still_computes_its_last_token():
    cluster = ToyCluster()
    answered(cluster, prompt(64))
    assert cached_tokens(answered(cluster, prompt(64))) == 48


def test_the_same_tokens_after_a_different_start_are_not_reused():
    cluster = ToyCluster()
    answered(cluster, prompt(64))
    assert cached_tokens(answered(cluster, [999, *prompt(64)[1:]])) == 0


def test_only_the_blocks_that_the_consumer_lacks_are_sent():
    cluster = ToyCluster()
    answered(cluster, prompt(320))
    answered(cluster, prompt(320) + prompt(20))
    assert cluster.router.transfer_bytes.total() == LAYOUT.size_bytes(20 + 2)


def test_a_follow_up_turn_reuses_the_kv_of_the_last_answer():
    cluster = ToyCluster(placement="adaptive")
    first = answered(cluster, prompt(100), max_tokens=400)
    assert first.record.path == "split"
    second = answered(cluster, prompt(100) + first.token_ids + prompt(10))
    assert cached_tokens(second) == 496


def test_a_request_goes_to_the_worker_that_has_its_prefix():
    cluster = ToyCluster(prefill=4)
    firsts = [cluster.submit(prompt(500, first)) for first in range(4)]
    finish(cluster)
    assert len({caller.record.workers[0] for caller in firsts}) == 4
    for first in (2, 0, 3, 1):
        assert cached_tokens(answered(cluster, [*prompt(500, first), 7])) == 496


@pytest.mark.parametrize(
    ("prefix_cache", "own", "others"), [("tenant", 96, 0), ("shared", 96, 96), ("none", 0, 0)]
)
def test_tenants_share_a_cache_only_if_the_policy_says_so(prefix_cache, own, others):
    cluster = ToyCluster(policy=Policy(workers=Workers(prefix_cache=prefix_cache)))
    answered(cluster, prompt(100), tenant="a")
    assert cached_tokens(answered(cluster, prompt(100), tenant="a")) == own
    assert cached_tokens(answered(cluster, prompt(100), tenant="b")) == others


def test_requests_that_arrive_together_compute_their_prefix_once():
    cluster = ToyCluster()
    for last in range(8):
        cluster.submit([*prompt(800), last], max_tokens=1)
    finish(cluster)
    assert tokens_computed(cluster) == 800 + 8


def test_the_prefix_that_was_used_longest_ago_is_evicted_from_its_end():
    cluster = ToyCluster(make_engine=pools(24))
    for first in (0, 1, 0, 2):
        answered(cluster, prompt(161, first), max_tokens=1)
    assert cached_tokens(answered(cluster, prompt(161, 0), max_tokens=1)) == 160
    assert 0 < cached_tokens(answered(cluster, prompt(161, 1), max_tokens=1)) < 80


def test_a_scored_prompt_gets_every_score_though_it_is_cached():
    cluster = ToyCluster()
    answered(cluster, prompt(100))
    assert len(answered(cluster, prompt(100), prompt_logprobs=0).tokens[0].prompt) == 99
