"""Schemas, tool calls and thinking, from a random model that only its grammar keeps in line."""

import asyncio
import json
import shutil
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from hotstage.models.checkpoint import open_checkpoint
from tests.support import openai_spec
from tests.support.api import (
    CHAT,
    COMPLETE,
    HELLO,
    RESPOND,
    events_of,
    favour,
    refusal_of,
    reply_of,
    token_of,
)
from tests.support.batches import sdk
from tests.support.chat_formats import TOOL_TEMPLATES, speaking
from tests.support.local import local_cluster
from tests.support.models import EOS


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=6)
    size: Literal["small", "large"]


def object_of(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def format_of(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def hurry(cluster):
    """Nudges the model to close what it has opened."""
    return favour(cluster, {'"': 4, "}": 5, "]": 4, " ": -4, "\n": -4, "\t": -4, "\r": -4})


SCHEMAS = [
    object_of(name={"type": "string"}, age={"type": "integer", "minimum": -5, "maximum": 120}),
    object_of(id={"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"}, tag={"enum": ['é"\\', None]}),
    {"type": "array", "items": {"type": "number", "exclusiveMinimum": 0}, "maxItems": 3},
    object_of(value={"type": "boolean"}, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    {"type": "object", "properties": {"text": {"type": "string", "minLength": 2, "maxLength": 4}}},
]


async def test_every_finished_answer_fits_its_schema(cluster):
    body = {"messages": HELLO, "n": 50, "seed": 1, "max_tokens": 80, "logit_bias": hurry(cluster)}
    body["service_tier"] = "flex"
    finished = 0
    for schema in SCHEMAS:
        reply = await reply_of(cluster, CHAT, body | {"response_format": format_of(schema)})
        for choice in reply["choices"]:
            if choice["finish_reason"] == "stop":
                jsonschema.validate(json.loads(choice["message"]["content"]), schema)
                finished += 1
    assert finished >= 200


async def test_json_is_the_same_handed_off_preempted_or_alone(tiny, cluster):
    schema = object_of(text={"type": "string", "minLength": 40, "maxLength": 40})
    body = {"prompt": "x" * 100, "response_format": format_of(schema), "service_tier": "flex"}
    bodies = [body | {"prompt": str(seed) * 100, "seed": seed} for seed in range(4)]
    alone = [(await reply_of(cluster, COMPLETE, body))["choices"] for body in bodies]
    assert (await cluster.get("/status"))["kv_transfers"] == 4
    assert {len(json.loads(choices[0]["text"])["text"]) for choices in alone} == {40}

    async with local_cluster(tiny, kv_blocks=32, placement="colocated", prefill=0) as cramped:
        for _ in range(20):  # It learns to expect short answers, and then takes too many.
            short = {"prompt": "x", "logit_bias": {EOS: 100}, "service_tier": "flex"}
            await reply_of(cramped, COMPLETE, short)
        replies = await asyncio.gather(*(reply_of(cramped, COMPLETE, body) for body in bodies))
        assert sum(w["preemptions"] for w in (await cramped.get("/status"))["workers"]) > 0
    assert [reply["choices"] for reply in replies] == alone


async def test_the_clients_parse_helpers_get_their_models(cluster, client):
    ask = {"model": "tiny", "messages": HELLO, "seed": 1, "logit_bias": hurry(cluster)}
    parsed = (await client.chat.completions.parse(**ask, response_format=Place)).choices[0]
    async with client.chat.completions.stream(**ask, response_format=Place) as stream:
        streamed = (await stream.get_final_completion()).choices[0]
    assert isinstance(parsed.message.parsed, Place)
    assert streamed.message.parsed == parsed.message.parsed

    reply = await client.chat.completions.create(**ask, response_format={"type": "json_object"})
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize("chat_format", TOOL_TEMPLATES)
async def test_a_tool_is_called_streamed_or_not_and_its_result_is_taken(tagged, chat_format):
    tools = [openai.pydantic_function_tool(Place), {"type": "function", "function": {"name": "f"}}]
    async with speaking(tagged, chat_format) as cluster:
        chat = sdk(cluster).chat.completions
        ask = {"model": "tiny", "messages": HELLO, "seed": 1, "logit_bias": hurry(cluster)}
        ask |= {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "Place"}}}
        whole = await reply_of(cluster, CHAT, ask)
        openai_spec.check("CreateChatCompletionResponse", whole)
        choice = whole["choices"][0]
        (call,) = choice["message"]["tool_calls"]
        assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)

        async with chat.stream(**ask) as stream:
            chunks = [event.chunk async for event in stream if event.type == "chunk"]
            streamed = (await stream.get_final_completion()).choices[0]
        openai_spec.check("CreateChatCompletionStreamResponse", chunks[1].to_dict())
        assert len(chunks) > 10
        place = Place.model_validate_json(call["function"]["arguments"])
        assert streamed.message.tool_calls[0].function.parsed_arguments == place
        assert streamed.finish_reason == "tool_calls"

        result = {"role": "tool", "tool_call_id": call["id"], "content": "Found."}
        messages = [*HELLO, streamed.message, result]
        after = await chat.create(model="tiny", messages=messages, tools=tools, max_tokens=2)
        assert after.usage.prompt_tokens > whole["usage"]["prompt_tokens"] + len("Found.")


async def test_the_model_may_call_several_tools_or_none_or_be_cut_short(tagged):
    tools = [{"type": "function", "function": {"name": name}} for name in ("left", "right")]
    async with speaking(tagged, "mistral with tags") as cluster:
        ask = {"model": "tiny", "messages": HELLO, "tools": tools, "seed": 1, "max_tokens": 40}
        calling = favour(cluster, {"[TOOL_CALLS]": 100, "}": 100})
        choice = (await reply_of(cluster, CHAT, ask | {"logit_bias": calling}))["choices"][0]
        calls = choice["message"]["tool_calls"]
        assert choice["finish_reason"] == "length"
        assert len({call["id"] for call in calls}) == len(calls) > 2
        events = await events_of(cluster, CHAT, ask | {"logit_bias": calling})
        deltas = [c for e in events for c in e["choices"][0]["delta"].get("tool_calls", ())]
        assert [(c["index"], c["function"]["name"]) for c in deltas if "id" in c] == [
            (index, call["function"]["name"]) for index, call in enumerate(calls)
        ]

        talking = ask | {"logit_bias": favour(cluster, {"x": 100})}
        message = (await reply_of(cluster, CHAT, talking))["choices"][0]["message"]
        assert message == {"role": "assistant", "content": "x" * 40, "refusal": None}


async def test_thinking_comes_apart_from_the_answer_and_is_counted(tagged):
    async with speaking(tagged, "must think") as cluster:
        # The penalty wears the bias for "a" down, until ending the thought is likelier.
        biases = favour(cluster, {"a": 100, "</think>": 80, "\n": -100})
        body = {"messages": HELLO, "temperature": 0, "frequency_penalty": 2, "logit_bias": biases}
        body["response_format"] = format_of({"const": "b"})
        reply = await reply_of(cluster, CHAT, body)
        deltas = [event["choices"][0]["delta"] for event in await events_of(cluster, CHAT, body)]
    message = reply["choices"][0]["message"]
    assert (set(message["reasoning"]), message["content"]) == ({"a"}, '"b"')
    for field in ("reasoning", "content"):
        assert "".join(delta.get(field, "") for delta in deltas) == message[field]
    thought_tokens = reply["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert thought_tokens == len(message["reasoning"]) + 1


async def test_what_could_end_an_answer_inside_its_json_is_refused(cluster):
    body = {"messages": HELLO, "response_format": format_of({"const": 1})}
    tools = {"messages": HELLO, "tools": [{"function": {"name": "f"}}]}
    quote = {"stop_token_ids": [token_of(cluster, '"')]}
    for asked, ending in ((body, quote), (body, {"stop": ["}"]}), (tools, quote)):
        assert (await refusal_of(cluster, CHAT, asked | ending))["param"] in ending
    reply = await reply_of(cluster, CHAT, body | {"stop_token_ids": [EOS], "stop": "</s>"})
    assert reply["choices"][0]["message"]["content"] == "1"


async def test_only_a_strict_format_needs_a_schema_that_can_be_enforced(cluster):
    schema = {"type": "array", "uniqueItems": True, "maxItems": 0}
    for strict, status in ((False, 200), (True, 400)):
        named = {"name": "answer", "schema": schema, "strict": strict}
        chat = {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": named}}
        response = {"input": "Hi", "text": {"format": {"type": "json_schema"} | named}}
        assert (await cluster.post(CHAT, chat))[0] == status
        assert (await cluster.post(RESPOND, response))[0] == status


async def test_a_calls_markup_is_no_content_if_it_is_cut_short_or_forbidden(tagged):
    async with speaking(tagged, "qwen") as cluster:
        tools = [{"type": "function", "function": {"name": "f"}}]
        ask = {"messages": HELLO, "tools": tools, "tool_choice": "required", "max_tokens": 5}
        choice = (await reply_of(cluster, CHAT, ask))["choices"][0]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("", "length")
        events = await events_of(cluster, CHAT, ask)
        assert not any(event["choices"][0]["delta"].get("content") for event in events)

        eager = favour(cluster, {"<tool_call>": 100, "x": 50})
        reply = await reply_of(cluster, CHAT, ask | {"tool_choice": "none", "logit_bias": eager})
        assert reply["choices"][0]["message"]["content"] == "xxxxx"


async def test_a_grammar_works_with_a_token_that_has_no_row_in_the_embeddings(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(folder)
    async with local_cluster(open_checkpoint(folder, "padded")) as cluster:
        messages = [{"role": "user", "content": "<pad>"}]
        body = {"messages": messages, "response_format": format_of({"const": True})}
        assert (await reply_of(cluster, CHAT, body))["choices"][0]["message"]["content"] == "true"


async def test_a_model_is_kept_from_an_escape_only_where_it_is_needless(cluster):
    async def answer(value, bias):
        body = {"messages": HELLO, "response_format": format_of({"const": value})}
        body |= {"temperature": 0, "logit_bias": favour(cluster, {"\\": bias})}
        return (await reply_of(cluster, CHAT, body))["choices"][0]["message"]["content"].lower()

    assert await answer("aü", bias=15) == r'"a\u00fc"'
    assert await answer("a", bias=100) == r'"\u0061"'
