"""A request gets the same bits however it is served. Real kernels run under the real cores."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotstage.router.lengths import OutputLengths
from hotstage.router.text import Text
from tests.support.crowds import cluster_of, random_requests, random_sampling, serve, serve_alone


@settings(max_examples=30)
@given(
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from(["bfloat16", "float32"]),
    crowd=st.sampled_from([32, 7, 2]),
    placement=st.sampled_from(["split", "colocated"]),
    chunk_tokens=st.integers(1, 200),
    threads=st.integers(1, 4),
    kv_blocks=st.sampled_from([9, 24, 512]),
)
def test_any_way_of_serving_gives_the_same_bits(
    tiny, seed, dtype, crowd, placement, chunk_tokens, threads, kv_blocks
):
    requests = random_requests(random.Random(seed), crowd)
    cluster = cluster_of(
        tiny, placement, chunk_tokens, seed, dtype=dtype, threads=threads, kv_blocks=kv_blocks
    )
    assert serve(cluster, requests) == serve_alone(tiny, requests, dtype=dtype)


@pytest.mark.parametrize("placement", ["split", "colocated"])
def test_preemption_changes_no_bit(tiny, placement):
    requests = [request | {"max_tokens": 120} for request in random_requests(random.Random(1), 8)]
    cluster = cluster_of(tiny, placement, chunk_tokens=37, threads=3, kv_blocks=24)
    assert serve(cluster, requests) == serve_alone(tiny, requests)
    assert cluster.decode[0].core.scheduler.load().preemptions > 0


def test_the_real_model_is_exact_in_a_crowd_split_chunked_threaded_and_preempted(
    smollm, monkeypatch
):
    # Answers that run longer than expected overfill the pool.
    monkeypatch.setattr(OutputLengths, "expect", lambda self, request: 1)
    rng, text = random.Random(0), Text(smollm.folder, None)
    requests = [
        {
            "prompt_ids": text.encode_prompt(
                f"Fact {number} about the {'deep ' * (number % 9)}sea"
            ),
            "max_tokens": 44,
            "sampling": random_sampling(rng),
        }
        for number in range(32)
    ]
    cluster = cluster_of(smollm, "split", chunk_tokens=53, threads=2, kv_blocks=100)
    crowded = serve(cluster, requests)

    decoder = cluster.decode[0]
    assert max(len(step.spans) for step in decoder.steps) == 32
    assert decoder.core.scheduler.load().preemptions > 0
    assert cluster.router.transfers.total() == 32
    watched = [0, 15, 30, 31]  # The youngest are the ones preempted.
    alone = serve_alone(smollm, [requests[index] for index in watched])
    assert [crowded[index] for index in watched] == alone
