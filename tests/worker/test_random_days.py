"""Every feature at once, with seeded cancels, kills, edits and tiny KV pools."""

import math
import random

import pytest

from hotstage.engine.drafting import DraftingEngine
from hotstage.policy.types import Batching, Policy, Route, Slo, TrafficClass, Workers
from hotstage.sim.cluster import SimCluster
from hotstage.sim.toy import ToyEngine
from tests.support.scenarios import FallibleEngine, finish, prompt


def random_slo(rng):
    def maybe(*seconds):
        return rng.choice([math.inf, *seconds])

    return Slo(
        ttft_s=maybe(0.001, 0.05, 1),
        tpot_s=maybe(0.001, 0.012, 0.05),
        max_gap_s=maybe(0.02, 0.3),
        completion_s=maybe(0.1, 2, 600),
    )


def random_policy(rng):
    names = ["interactive", *rng.sample(["code", "voice"], rng.randint(0, 2)), "batch"]
    classes = {
        name: TrafficClass(
            slo=random_slo(rng),
            batching=Batching(
                max_batch_size=rng.choice([None, rng.randint(1, 8)]),
                max_batch_tokens=rng.choice([None, rng.randint(1, 80)]),
                max_kv_share=rng.choice([1, 0.3]),
                max_wait_s=rng.choice([None, 0, 0.05]),
                order=rng.choice(["arrival", "deadline", "shortest"]),
            ),
            min_share=rng.choice([0, 0.05, 0.2]),
            max_requests=rng.choice([4, 4096, 4096]),
            on_overload=rng.choice(["queue", "queue", "refuse"]),
        )
        for name in names
    }
    return Policy(
        classes=classes,
        routes=(
            Route(name="spare", slo=random_slo(rng), on_overload="demote"),
            Route(name="drafted", speculation="draft"),
            Route(name="looked-up", speculation="lookup"),
        ),
        workers=Workers(scheduling=rng.choice(["chunked", "prefill-first", "decode-first"])),
    )


def random_prompt(rng, cluster):
    """Many start as an earlier request, or its answer, did."""
    texts = [caller.request.prompt_ids + caller.token_ids for caller in cluster.callers.values()]
    start = rng.choice(texts) if texts and rng.random() < 0.6 else []
    return (start + prompt(90, len(texts)))[: rng.randint(1, 90)]


@pytest.mark.parametrize("seed", range(80))
def test_a_random_day_ends_with_right_answers_and_nothing_held(seed):
    rng = random.Random(seed)
    blocks = rng.choice([10, 16, 100])
    cluster = SimCluster(
        prefill=rng.randint(1, 2),
        decode=rng.randint(1, 3),
        placement=rng.choice(["adaptive", "split", "colocated"]),
        policy=random_policy(rng),
        make_engine=lambda role: DraftingEngine(
            ToyEngine(blocks), FallibleEngine(blocks, 0.8), 0.1
        ),
        seed=seed,
    )
    kill_at = rng.randrange(40)
    for turn in range(25):
        prompt_ids, choices = random_prompt(rng, cluster), rng.choice([1, 1, 1, 1, 3])
        route, tenant = rng.choice(cluster.policy.all_routes()).name, rng.choice("abc")
        family = f"request-{len(cluster.callers)}" if choices > 1 else ""
        for _ in range(choices):
            cluster.submit(
                prompt_ids,
                max_tokens=rng.randint(1, 70),
                route=route,
                tenant=tenant,
                stop_ids=tuple(rng.sample(range(1000), 15)),
                prompt_logprobs=None if family else rng.choice([None, None, 0]),
                family=family,
            )
        cluster.run_for(rng.expovariate(20))
        if rng.random() < 0.3:
            cluster.cancel(rng.choice(list(cluster.callers.values())[-4:]))
        if rng.random() < 0.1:
            cluster.edit_policy(random_policy(rng))
        if turn == kill_at:
            cluster.kill(rng.choice(cluster.prefill + cluster.decode))
    finish(cluster)
    assert "failed" not in {caller.outcome for caller in cluster.callers.values()}
