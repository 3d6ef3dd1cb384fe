"""Requests served by real engines under the real cores, and the bits of their answers."""

import numpy as np

from hotstage.engine.load import load_engine
from hotstage.policy.types import Batching
from hotstage.protos.worker_pb2 import Sampling
from hotstage.sim.cluster import SimCluster
from tests.support.models import engine_settings
from tests.support.scenarios import lanes


def cluster_of(checkpoint, placement, chunk_tokens, seed=0, **engine):
    def make_engine(role):
        loaded = load_engine(checkpoint, engine_settings(**engine))
        loaded.kv.data[:] = 0xFF  # NaNs, which spoil any answer that reads a slot it should not.
        return loaded

    return SimCluster(
        prefill=1 if placement == "split" else 0,
        placement=placement,
        policy=lanes(Batching(max_batch_tokens=chunk_tokens)),
        make_engine=make_engine,
        seed=seed,
    )


def serve(cluster, requests):
    callers = [cluster.submit(**request) for request in requests]
    cluster.run_until_idle()
    cluster.assert_no_leaks()
    return [bits_of(caller) for caller in callers]


def serve_alone(checkpoint, requests, **engine):
    cluster = cluster_of(checkpoint, "colocated", chunk_tokens=512, **engine)
    return [serve(cluster, [request])[0] for request in requests]


def bits_of(caller):
    assert caller.outcome == "length"
    assert np.isfinite([token.logprob for token in caller.tokens]).all()
    return [(t.id, t.logprob, list(t.top_ids), list(t.top_logprobs)) for t in caller.tokens]


def random_sampling(rng):
    return Sampling(
        temperature=rng.choice([0, 0.7, 1.3]),
        top_p=rng.choice([1, 0.9]),
        top_k=rng.choice([0, 40]),
        seed=rng.getrandbits(64),
        logprobs=3,
    )


def random_requests(rng, count):
    return [
        {
            "prompt_ids": rng.choices(range(259), k=rng.randint(1, 90)),
            "max_tokens": rng.randint(1, 50),
            "sampling": random_sampling(rng),
        }
        for _ in range(count)
    ]
