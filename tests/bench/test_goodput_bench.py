import pytest

from hotstage.bench.load import ScriptedEngine, replay
from hotstage.policy.types import Slo
from hotstage.sim.traffic import Call, Reply
from tests.support import local

CALL = Call(at_s=10, prompt_tokens=500, output_tokens=3, sends_max_tokens=True)
SLO = Slo(ttft_s=1, ttft_per_1k_tokens_s=2, tpot_s=1, max_gap_s=1.5, completion_s=3.5)


@pytest.mark.parametrize(
    ("token_times", "is_good"),
    [
        ([12, 12.5, 13], True),
        ([], False),
        ([11, 12], False),
        ([12.1, 12.2, 12.3], False),
        ([11, 12.1, 13.2], False),
        ([11, 11.1, 12.7], False),
        ([12, 13, 13.6], False),
    ],
    ids=["good", "refused", "cut short", "ttft", "tpot", "max_gap", "completion"],
)
def test_a_reply_is_good_only_within_every_target(token_times, is_good):
    assert Reply(CALL, token_times).is_good(SLO) == is_good


async def test_the_real_engine_ends_each_answer_where_the_script_says(smollm, monkeypatch):
    monkeypatch.setattr(local, "load_engine", ScriptedEngine)
    calls = [
        Call(at_s=0.1, prompt_tokens=20, output_tokens=7, sends_max_tokens=False),
        Call(at_s=0, prompt_tokens=9, output_tokens=4, sends_max_tokens=True, route="batch"),
    ]
    async with local.local_cluster(smollm, kv_blocks=512) as cluster:
        replies = await replay(cluster.url, calls)
    assert [len(reply.token_times) for reply in replies] == [7, 4]
    assert replies[0].token_times[0] > 0.1
