"""Turns gRPC's requests into the HTTP API's bodies, so that one set of checks serves both."""

from collections.abc import Mapping, MutableSequence
from typing import Any

from google.protobuf.message import Message as AnyMessage

from hotstage.protos.inference_pb2 import (
    DetokenizeRequest,
    EmbedRequest,
    GenerateRequest,
    Message,
    TokenizeRequest,
    Tool,
)
from hotstage.router import Json
from hotstage.router.api.json_body import decode_json
from hotstage.router.api.openai.schemas.chat import ChatBody
from hotstage.router.api.openai.schemas.completions import CompletionBody
from hotstage.router.api.openai.schemas.tokens import DetokenizeBody, TokenizeBody
from hotstage.router.errors import ApiError, invalid
from hotstage.router.processing.embedding_inputs import EmbeddingsBody

PROMPTS = {"messages", "prompt", "prompt_ids"}
MAX_JSON_CHARACTERS = 1 << 20  # Of the JSON in one field, or in all the tools together.
CHAT_ONLY = ("tools", "tool_choice", "tool_name", "chat_template_kwargs")


def fields_of(message: AnyMessage) -> Json:
    """Those that are set."""
    return {field.name: _plain(value) for field, value in message.ListFields()}


def generation_body(request: GenerateRequest, *, stream: bool) -> ChatBody | CompletionBody:
    fields = fields_of(request) | {"stream": stream}
    if len(PROMPTS & fields.keys()) != 1:
        raise invalid("messages", "give exactly one of messages, prompt and prompt_ids")
    if request.HasField("json_schema"):
        schema = _decode("json_schema", request.json_schema)
        named = {"schema": schema, "strict": request.strict}
        fields["response_format"] = {"type": "json_schema", "json_schema": named}
    return _chat_body(request, fields) if request.messages else _completion_body(request, fields)


def tokenize_body(request: TokenizeRequest) -> TokenizeBody:
    return TokenizeBody.parse(fields_of(request) | {"messages": _messages(request) or None})


def detokenize_body(request: DetokenizeRequest) -> DetokenizeBody:
    return DetokenizeBody.parse({"tokens": []} | fields_of(request))


def embeddings_body(request: EmbedRequest) -> EmbeddingsBody:
    return EmbeddingsBody.parse(fields_of(request))


def _completion_body(request: GenerateRequest, fields: Json) -> CompletionBody:
    for name in CHAT_ONLY:
        if name in fields:
            raise invalid(name, "needs messages, not a prompt")
    return CompletionBody.parse(fields | {"prompt": fields.get("prompt_ids", request.prompt)})


def _chat_body(request: GenerateRequest, fields: Json) -> ChatBody:
    fields["messages"] = _messages(request)
    if sum(len(tool.parameters) for tool in request.tools) > MAX_JSON_CHARACTERS:
        raise invalid("tools", f"their parameters are over {MAX_JSON_CHARACTERS >> 20} MiB")
    fields["tools"] = list(map(_tool, request.tools))
    if request.HasField("logprobs"):
        fields |= {"logprobs": True, "top_logprobs": request.logprobs}
    if request.HasField("tool_name"):
        fields["tool_choice"] = {"type": "function", "function": {"name": request.tool_name}}
    if request.HasField("chat_template_kwargs"):
        variables = _decode("chat_template_kwargs", request.chat_template_kwargs)
        fields["chat_template_kwargs"] = variables
    return ChatBody.parse(fields)


def _messages(request: GenerateRequest | TokenizeRequest) -> list[Json]:
    return list(map(_message, request.messages))


def _message(message: Message) -> Json:
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    return fields_of(message) | {"content": message.content, "tool_calls": calls}


def _tool(tool: Tool) -> Json:
    function = fields_of(tool)
    if tool.HasField("parameters"):
        function["parameters"] = _decode("tools", tool.parameters)
    return {"type": "function", "function": function}


def _decode(field: str, text: str) -> object:
    if len(text) > MAX_JSON_CHARACTERS:
        raise invalid(field, f"is over {MAX_JSON_CHARACTERS >> 20} MiB. Make it smaller")
    try:
        return decode_json(text.encode())
    except ApiError as error:
        raise ApiError(f"{field}: must be JSON text. {error}", param=field) from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, MutableSequence) else value
