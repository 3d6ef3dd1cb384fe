"""The prefix cache, speculation and a model's own defaults, as a caller meets them."""

import json
import shutil

from hotstage.models.checkpoint import open_checkpoint
from hotstage.protos.inference_pb2 import GenerateRequest
from hotstage.scheduler import drafts
from tests.support import openai_spec
from tests.support.api import CHAT, COMPLETE, HELLO, RESPOND, events_of, reply_of
from tests.support.local import local_cluster


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_usage_counts_the_cached_tokens_of_each_prompt_once(cluster):
    body = {"prompt": [5] * 40, "max_tokens": 2}
    assert cached_tokens(await reply_of(cluster, COMPLETE, body | {"n": 3})) == 0
    assert cached_tokens(await reply_of(cluster, COMPLETE, body | {"n": 3})) == 32

    chat = {"messages": [{"role": "user", "content": "x" * 40}], "max_tokens": 2}
    await reply_of(cluster, CHAT, chat)
    *_, last = await events_of(cluster, CHAT, chat | {"stream_options": {"include_usage": True}})
    assert cached_tokens(last) == 48
    openai_spec.check("CreateChatCompletionStreamResponse", last)
    response = await reply_of(cluster, RESPOND, {"input": "x" * 40, "max_output_tokens": 2})
    assert response["usage"]["input_tokens_details"]["cached_tokens"] == 48


async def test_a_salt_scopes_the_cache(cluster):
    async def cached(**fields):
        body = {"messages": [{"role": "user", "content": "x" * 40}], "max_tokens": 1} | fields
        return cached_tokens(await reply_of(cluster, CHAT, body))

    assert await cached(cache_salt="a") == await cached(cache_salt="b") == await cached() == 0
    assert await cached(cache_salt="a") == 48
    for salt, expected in (("a", 48), ("c", 0)):
        body = {"input": "x" * 40, "max_output_tokens": 1, "cache_salt": salt}
        usage = (await reply_of(cluster, RESPOND, body))["usage"]
        assert usage["input_tokens_details"]["cached_tokens"] == expected
    messages = [{"role": "user", "content": "x" * 40}]
    request = GenerateRequest(messages=messages, max_tokens=1, cache_salt="d")
    replies = [await cluster.grpc.Generate(request) for _ in range(2)]
    assert [reply.usage.cached_tokens for reply in replies] == [0, 48]


async def test_a_models_sampling_defaults_apply_to_what_the_caller_leaves_out(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    async with local_cluster(open_checkpoint(folder, "narrow")) as cluster:

        async def text(**fields):
            body = {"prompt": "Hello", "max_tokens": 12, "seed": 1} | fields
            return (await reply_of(cluster, COMPLETE, body))["choices"][0]["text"]

        assert await text() == await text(top_k=0, temperature=0) != await text(top_k=0)


async def test_speculation_changes_no_text_json_or_call(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(drafts, "MARGIN", 0)  # On so small a model no draft token would pay.
    (tmp_path / "policy.yaml").write_text("routes: [{name: quick, speculation: lookup, slo: none}]")
    schema = {"type": "array", "items": {"const": "again"}, "minItems": 6, "maxItems": 6}
    tool = {"function": {"name": "f", "parameters": {"properties": {}}, "strict": True}}
    asks = [
        {"logit_bias": {"70": 100}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        {"tools": [tool], "tool_choice": "required"},
    ]

    def said(reply):
        message = reply["choices"][0]["message"]
        return message["content"], [call["function"] for call in message.get("tool_calls", ())]

    async with local_cluster(tiny, config=tmp_path / "policy.yaml") as cluster:
        for ask in asks:
            body = {"messages": HELLO, "seed": 1, "max_tokens": 90} | ask
            plain = await reply_of(cluster, CHAT, body)
            assert said(await reply_of(cluster, "/routes/quick" + CHAT, body)) == said(plain)
        assert sum(w["right_guesses"] for w in (await cluster.get("/status"))["workers"]) > 0
