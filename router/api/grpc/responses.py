"""Turns the HTTP API's replies, and the chunks of its streams, into gRPC's responses."""

import orjson

from hotstage.protos.inference_pb2 import (
    Choice,
    EmbedResponse,
    GenerateResponse,
    TokenLogprob,
    ToolCall,
    TopLogprob,
    Usage,
)
from hotstage.router import Json
from hotstage.router.runtime.embeddings import Embedded


def generate_response(reply: Json) -> GenerateResponse:
    usage = _usage(reply["usage"]) if reply.get("usage") else None
    return GenerateResponse(choices=map(_choice, reply["choices"]), usage=usage)


def embed_response(embedded: Embedded) -> EmbedResponse:
    response = EmbedResponse(usage=Usage(prompt_tokens=embedded.prompt_tokens))
    for vector in embedded.vectors:
        response.embeddings.add(values=vector.tolist())
    return response


def _usage(usage: Json) -> Usage:
    return Usage(
        prompt_tokens=usage["prompt_tokens"],
        completion_tokens=usage["completion_tokens"],
        cached_tokens=usage["prompt_tokens_details"]["cached_tokens"],
    )


def _choice(choice: Json) -> Choice:
    message = choice.get("message") or choice.get("delta") or {}
    return Choice(
        index=choice["index"],
        text=choice.get("text") or message.get("content") or "",
        reasoning=message.get("reasoning") or "",
        tool_calls=[_tool_call(*call) for call in enumerate(message.get("tool_calls", ()))],
        logprobs=_logprobs(choice["logprobs"]) if choice.get("logprobs") else (),
        finish_reason=choice["finish_reason"],
    )


def _tool_call(position: int, call: Json) -> ToolCall:
    return ToolCall(index=call.get("index", position), id=call.get("id", ""), **call["function"])


def _logprobs(logprobs: Json) -> list[TokenLogprob]:
    """A chat has an object for each token, and a text completion a list for each field."""
    if "content" in logprobs:
        # A whole reply keeps these encoded.
        entries = (orjson.loads(orjson.dumps(entry)) for entry in logprobs["content"])
        return [
            _token(
                e["token"], e["logprob"], [(t["token"], t["logprob"]) for t in e["top_logprobs"]]
            )
            for e in entries
        ]
    columns = (logprobs[name] for name in ("tokens", "token_logprobs", "top_logprobs"))
    return [
        _token(token, logprob, list((top or {}).items()))
        for token, logprob, top in zip(*columns, strict=True)
    ]


def _token(token: str, logprob: float | None, top: list[tuple[str, float]]) -> TokenLogprob:
    top_logprobs = [TopLogprob(token=other, logprob=value) for other, value in top]
    return TokenLogprob(token=token, logprob=logprob, top_logprobs=top_logprobs)
