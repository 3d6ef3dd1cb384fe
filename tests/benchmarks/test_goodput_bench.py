from benchmarks.scripted import load_scripted_engine, replay_scripted
from hotstage.tools.load.calls import Call
from tests.support import local


async def test_the_real_engine_ends_each_answer_where_the_script_says(smollm, monkeypatch):
    monkeypatch.setattr(local, "load_engine", load_scripted_engine)
    calls = [
        Call(at_s=0.1, prompt_tokens=20, output_tokens=7, sends_max_tokens=False),
        Call(at_s=0, prompt_tokens=9, output_tokens=4, sends_max_tokens=True, route="batch"),
    ]
    async with local.local_cluster(smollm, kv_blocks=512) as cluster:
        replies = await replay_scripted(cluster.url, calls)
    assert [reply.output_tokens for reply in replies] == [7, 4]
    assert replies[0].token_times[0] > 0.1
