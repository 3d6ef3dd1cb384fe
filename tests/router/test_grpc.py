import grpc
import pytest

from hotstage.protos.inference_pb2 import GenerateRequest

HELLO = [{"role": "user", "content": "Hello"}]
SETTINGS = {"max_tokens": 30, "seed": 3, "temperature": 0.8, "top_k": 50, "ignore_eos": True}


async def test_a_chat_equals_the_same_chat_over_http(cluster):
    body = {"messages": HELLO, **SETTINGS}
    _, http = await cluster.post(
        "/v1/chat/completions", body | {"logprobs": True, "top_logprobs": 2}
    )
    responses = [r async for r in cluster.grpc.Generate(GenerateRequest(**body, logprobs=2))]

    choice = http["choices"][0]
    assert "".join(response.text for response in responses) == choice["message"]["content"]
    assert [(r.logprob, [top.text for top in r.top_logprobs]) for r in responses] == [
        (entry["logprob"], [top["token"] for top in entry["top_logprobs"]])
        for entry in choice["logprobs"]["content"]
    ]
    assert [response.finish_reason for response in responses] == [""] * 29 + ["length"]
    assert responses[-1].usage.prompt_tokens == http["usage"]["prompt_tokens"]
    assert responses[-1].usage.completion_tokens == 30


async def test_a_prompt_obeys_stop_strings_and_metadata_sets_its_class(cluster):
    _, http = await cluster.post("/v1/completions", {"prompt": "Hello", **SETTINGS})
    text = http["choices"][0]["text"]
    request = GenerateRequest(prompt="Hello", stop=[text[9:12]], **SETTINGS)
    call = cluster.grpc.Generate(request, metadata=[("x-traffic-class", "batch")])
    assert "".join([response.text async for response in call]) == text[: text.index(text[9:12])]
    assert (await call.initial_metadata())["x-traffic-class"] == "batch"


@pytest.mark.parametrize(
    ("fields", "code", "named"),
    [
        ({}, "INVALID_ARGUMENT", "messages, prompt"),
        ({"prompt": "Hi", "messages": HELLO}, "INVALID_ARGUMENT", "messages, prompt"),
        ({"prompt": ""}, "INVALID_ARGUMENT", "prompt"),
        ({"prompt": "Hi", "temperature": float("nan")}, "INVALID_ARGUMENT", "temperature"),
        ({"prompt": "Hi", "max_tokens": 0}, "INVALID_ARGUMENT", "max_tokens"),
        ({"messages": HELLO, "logprobs": 21}, "INVALID_ARGUMENT", "logprobs"),
        ({"messages": [{"content": "Hi"}]}, "INVALID_ARGUMENT", "messages[0].role"),
        ({"prompt": "Hi", "model": "another"}, "NOT_FOUND", "model"),
    ],
)
async def test_bad_input_gets_a_status_that_names_the_field(cluster, fields, code, named):
    with pytest.raises(grpc.aio.AioRpcError) as refusal:
        await cluster.grpc.Generate(GenerateRequest(**fields)).read()
    assert refusal.value.code().name == code
    assert refusal.value.details().startswith(f"{named}: ")
