"""A short request cannot ask for a huge reply, and a huge prompt is refused at once."""

import asyncio
import json
import threading

import pytest

from hotstage.router.processing import reply_size
from hotstage.router.processing.class_threads import ClassThreads, stop_if_abandoned
from hotstage.router.runtime import generation
from tests.support.api import CHAT, COMPLETE, HELLO, RESPOND, refusal_of, reply_of
from tests.support.local import until
from tests.support.timed import policy

WIDE = {"messages": HELLO, "logprobs": True, "top_logprobs": 20}


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_that_could_be_too_large_is_refused_up_front(cluster, stream):
    scored = {"prompt": [[5] * 500] * 30, "echo": True, "logprobs": 20, "max_tokens": 0}
    for path, body in ((CHAT, WIDE | {"n": 128, "max_tokens": 400}), (COMPLETE, scored)):
        error = await refusal_of(cluster, path, body | {"stream": stream})
        assert (error["param"], error["code"]) == ("max_tokens", "reply_too_large")
    assert not cluster.engines["prefill"].submitted


async def test_a_streamed_response_counts_each_copy_of_its_logprobs(cluster, monkeypatch):
    monkeypatch.setattr("hotstage.router.processing.reply_size.MAX_REPLY_LOGPROBS", 8)
    body = {"input": "Hi", "max_output_tokens": 2, "include": ["message.output_text.logprobs"]}
    await reply_of(cluster, RESPOND, body)
    error = await refusal_of(cluster, RESPOND, body | {"stream": True})
    assert (error["param"], error["code"]) == ("max_output_tokens", "reply_too_large")


async def test_tools_that_would_indent_into_megabytes_never_reach_the_template(cluster):
    nested = json.loads("[" * 150 + "0," * 9999 + "0" + "]" * 150)
    tools = [{"function": {"name": "f", "parameters": {"default": nested}}}]
    error = await refusal_of(cluster, CHAT, {"messages": HELLO, "tools": tools})
    assert "nested too deeply" in error["message"]


@pytest.mark.parametrize(
    ("arguments", "turns"), [("", 33), ("[" * 800, 1)], ids=["calls", "brackets"]
)
async def test_earlier_calls_are_bounded_over_all_messages(cluster, arguments, turns):
    calls = [{"function": {"name": "f", "arguments": arguments}}] * 128
    messages = HELLO + [{"role": "assistant", "tool_calls": calls}] * turns
    error = await refusal_of(cluster, CHAT, {"messages": messages})
    assert "the earlier turns have over" in error["message"]


async def test_a_limit_that_was_left_open_is_lowered_to_fit(cluster, monkeypatch):
    monkeypatch.setattr(reply_size, "MAX_REPLY_TOKENS", 20)
    monkeypatch.setattr(reply_size, "LEAST_LOWERED_LIMIT", 10)
    body = {"messages": HELLO, "ignore_eos": True}
    assert (await reply_of(cluster, CHAT, body | {"n": 2}))["usage"]["completion_tokens"] == 20
    assert (await refusal_of(cluster, CHAT, body | {"n": 3}))["code"] == "reply_too_large"


async def test_a_reply_that_outgrows_its_bytes_ends_with_an_error(cluster, monkeypatch):
    monkeypatch.setattr(generation, "MAX_KEPT_BYTES", 1000)
    error = await refusal_of(cluster, CHAT, WIDE | {"ignore_eos": True})
    assert error["code"] == "reply_too_large"


async def test_a_large_grammar_is_not_copied_for_very_many_choices(cluster):
    schema = {"enum": [f"{n} and some more words" for n in range(2000)]}
    body = {"messages": HELLO, "max_tokens": 1}
    body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    await reply_of(cluster, CHAT, body)
    assert (await refusal_of(cluster, CHAT, body | {"n": 128}))["param"] == "n"


async def test_tokens_that_wait_for_their_reader_are_bounded(cluster, monkeypatch):
    monkeypatch.setattr(generation, "MAX_UNREAD_TOKENS", 0)
    assert (await cluster.post(CHAT, {"messages": HELLO}))[0] == 408


async def test_megabytes_of_spaces_never_reach_the_tokenizer(cluster, monkeypatch):
    monkeypatch.setattr("hotstage.router.processing.tokenizer._encode", None)
    spaces = " " * 8_000_000
    for path, body in (
        (COMPLETE, {"prompt": spaces}),
        (CHAT, {"messages": [{"role": "user", "content": spaces}]}),
        (RESPOND, {"input": "Hi", "instructions": spaces}),
        ("/tokenize", {"prompt": spaces}),
        ("/tokenize", {"prompt": "\N{EM SPACE}" * 600_000}),
    ):
        assert (await refusal_of(cluster, path, body))["code"] == "context_length_exceeded"


async def test_a_tenant_over_its_rate_never_reaches_the_tokenizer(cluster, monkeypatch):
    cluster.router.apply_policy(policy("tenants: {anonymous: {tokens_per_minute: 60}}"))
    cluster.router.rates.deduct("anonymous", 10_000)
    monkeypatch.setattr("hotstage.router.processing.tokenizer._encode", None)
    assert (await cluster.post(COMPLETE, {"prompt": " " * 200_000}))[0] == 429


async def test_work_on_a_thread_ends_when_its_caller_leaves():
    threads, begun, has_left, went_on = ClassThreads("test"), *(threading.Event() for _ in "123")

    def work():
        begun.set()
        has_left.wait(60)
        stop_if_abandoned()
        went_on.set()

    caller = asyncio.create_task(threads.run("batch", "a", 2, work))
    await until(begun.is_set)
    caller.cancel()
    await until(caller.done)
    has_left.set()
    await threads.run("batch", "a", 2, stop_if_abandoned)
    assert not went_on.is_set()


async def test_tenants_take_turns_on_their_classs_thread():
    threads, gate, order = ClassThreads("test"), threading.Event(), []

    def job(tenant):
        return threads.run("batch", tenant, 9, lambda: gate.wait(60) and order.append(tenant))

    jobs = asyncio.gather(*map(job, "aaab"))
    await until(lambda: threads.waiting["batch"] == 4)
    gate.set()
    await jobs
    assert "".join(order) == "abaa"
