"""Calling the generation endpoints."""

import json

CHAT, COMPLETE, RESPOND = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]


async def reply_of(cluster, path, body):
    status, reply = await cluster.post(path, body)
    assert status == 200, reply
    return reply


async def refusal_of(cluster, path, body):
    status, reply = await cluster.post(path, body)
    assert status == 400, reply
    return reply["error"]


async def events_of(cluster, path, body):
    async with cluster.http.post(path, json=body | {"stream": True}) as response:
        assert response.content_type == "text/event-stream", await response.text()
        *events, rest = (await response.read()).split(b"\n\n")
    assert rest == b""
    events = [event for event in events if not event.startswith(b":")]
    if path != RESPOND:
        assert events.pop() == b"data: [DONE]"
    return [json.loads(event.partition(b"data: ")[2]) for event in events]


def counts_in(reply):
    return tuple(reply["usage"][f"{part}_tokens"] for part in ("prompt", "completion", "total"))


def token_of(cluster, text):
    (token_id,) = cluster.router.tokenizer.encode_prompt(text, add_special_tokens=False)
    return token_id


def favour(cluster, biases):
    """A logit_bias, which is how a test gets a random model to say something."""
    return {str(token_of(cluster, text)): bias for text, bias in biases.items()}
