"""Speculation changes how soon an output comes, and nothing else."""

from dataclasses import replace

import pytest

from hotstage.config.policy.types import Policy, Route, Slo, TrafficClass
from hotstage.engine.draft_model import DraftingEngine
from hotstage.speculation.proposers import NgramProposer
from tests.support.scenarios import FallibleEngine, finish, prompt
from tests.support.timed import CPU
from tests.support.toy import ToyCluster, ToyEngine

HARDWARE = replace(CPU, token_s=0.001, sample_s=0, spread=0)  # A lone decode takes 11 ms.
TOKENS = 200


def serve(speculation, make_engine, streams=1, prompt_ids=None):
    policy = Policy(
        classes={name: TrafficClass(slo=Slo()) for name in ("interactive", "batch")},
        routes=(Route(name="drafted", speculation=speculation),),
    )
    cluster = ToyCluster(policy=policy, hardware=HARDWARE, make_engine=make_engine)
    for first in range(streams):
        cluster.submit(prompt_ids or prompt(20, first), max_tokens=TOKENS, route="drafted")
    cluster.run_until_idle()
    cluster.assert_no_leaks()
    return cluster


def seconds(cluster):
    return max(caller.record.timings.completion_s for caller in cluster.callers.values())


def load(cluster):
    return cluster.decode[0].core.scheduler.load()


def drafted_by(acceptance_rate):
    return lambda role: DraftingEngine(ToyEngine(2048), FallibleEngine(2048, acceptance_rate), 0.1)


class Copyist(ToyEngine):
    """Says what it read 50 tokens ago."""

    def choose(self, context):
        return int(context[0, -50])


def test_lookup_speeds_up_an_answer_that_quotes_its_prompt():
    plain, drafted = (
        serve(kind, lambda role: Copyist(256), prompt_ids=prompt(50)) for kind in ("none", "lookup")
    )
    assert drafted.callers["request-0"].token_ids == 4 * prompt(50)
    assert seconds(drafted) < seconds(plain) / 3


def test_lookup_stops_trying_where_it_is_wrong():
    plain, drafted = (serve(kind, lambda role: ToyEngine(256)) for kind in ("none", "lookup"))
    finish(drafted)
    assert seconds(drafted) < 1.01 * seconds(plain)


def test_a_good_draft_model_speeds_up_one_stream():
    plain, drafted = (serve(kind, drafted_by(0.9)) for kind in ("none", "draft"))
    finish(drafted)
    assert 0 < load(drafted).right_guesses < load(drafted).guesses
    assert seconds(drafted) < seconds(plain) / 1.5


@pytest.mark.parametrize(
    ("acceptance_rate", "streams"), [(0, 1), (0.5, 48)], ids=["wrong", "loaded"]
)
def test_depth_falls_to_zero_where_draft_tokens_do_not_pay(acceptance_rate, streams):
    plain, drafted = (
        serve(kind, drafted_by(acceptance_rate), streams) for kind in ("none", "draft")
    )
    finish(drafted)
    assert load(drafted).guesses < 0.2 * TOKENS * streams
    assert seconds(drafted) < seconds(plain) / 0.97


def test_a_stop_token_among_accepted_draft_tokens_ends_the_answer():
    cluster = serve("draft", drafted_by(1))
    answer = cluster.callers["request-0"].token_ids
    caller = cluster.submit(prompt(20), max_tokens=TOKENS, route="drafted", stop_ids=(answer[13],))
    finish(cluster)
    assert (caller.outcome, caller.token_ids) == ("stop", answer[:14])


def test_lookup_follows_the_longest_and_then_the_latest_match():
    def drafted(token_ids):
        return [token_id for token_id, _ in NgramProposer(token_ids).propose()][:2]

    assert drafted([1, 2, 3, 4, 5, 9, 2, 3, 6, 7, 1, 2, 3]) == [4, 5]
    assert drafted([2, 3, 4, 5, 2, 3, 6, 7, 2, 3]) == [6, 7]
    assert drafted([1, 7, 7, 7]) == [7, 7]
    assert drafted([1, 2, 3, 4, 3]) == []
