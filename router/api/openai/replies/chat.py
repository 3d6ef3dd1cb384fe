"""The reply to a chat completion."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from orjson import Fragment

from hotstage.router import Json
from hotstage.router.api.openai.replies.choices import ChoicesReply
from hotstage.router.api.openai.replies.logprobs import chat_logprob
from hotstage.router.api.openai.schemas.chat import ChatBody
from hotstage.router.control.events import Output
from hotstage.router.processing.chat.layout import Thinking
from hotstage.router.processing.output_parser import Kind, OutputParser, Piece
from hotstage.router.processing.tokenizer import Tokenizer
from hotstage.router.runtime.generation import Generation

TEXT_FIELDS = {Kind.REASONING: "reasoning", Kind.CONTENT: "content"}


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


@dataclass(slots=True)
class _Choice:
    reader: OutputParser
    has_begun: bool = False
    calls_begun: int = 0
    # The rest is kept only for a reply that is not streamed.
    message: Json = field(default_factory=lambda: {"role": "assistant", "refusal": None})
    logprobs: list[Fragment] = field(default_factory=list)
    finish_reason: str | None = None

    def delta(self, pieces: list[Piece]) -> Json:
        delta: Json = {} if self.has_begun else {"role": "assistant", "content": ""}
        self.has_begun = True
        for kind, text in pieces:
            if name := TEXT_FIELDS.get(kind):
                delta[name] = delta.get(name, "") + text
            elif kind is Kind.CALL:
                call = {"index": self.calls_begun, "id": new_call_id(), "type": "function"}
                call["function"] = {"name": text, "arguments": ""}
                delta.setdefault("tool_calls", []).append(call)
                self.calls_begun += 1
            else:
                more = {"index": self.calls_begun - 1, "function": {"arguments": ""}}
                delta.setdefault("tool_calls", [more])[-1]["function"]["arguments"] += text
        return delta

    def add(self, delta: Json) -> None:
        for name in TEXT_FIELDS.values():
            if name in delta:
                self.message[name] = self.message.get(name, "") + delta[name]
        for call in delta.get("tool_calls", ()):
            calls = self.message.setdefault("tool_calls", [])
            if "id" in call:
                calls.append({name: call[name] for name in ("id", "type", "function")})
            else:
                calls[-1]["function"]["arguments"] += call["function"]["arguments"]


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, generation: Generation, body: ChatBody, model: str, text: Tokenizer) -> None:
        super().__init__(generation, body, model)
        if body.service_tier:
            self._head["service_tier"] = generation.service_tier
        self._text = text
        self._choices = [_Choice(OutputParser(generation.call.layout)) for _ in range(body.n)]

    def chunks(self, output: Output) -> list[Json]:
        """OpenAI's client fails unless the choices begin in order, so any before this one do."""
        openings = [
            self._head | {"choices": [self._blank_choice(index) | {"delta": choice.delta([])}]}
            for index, choice in enumerate(self._choices[: output.index])
            if not choice.has_begun
        ]
        return openings + super().chunks(output)

    def _chunk_choice(self, output: Output) -> Json | None:
        choice = self._choices[output.index]
        reader, finish_reason = choice.reader, output.finish_reason
        delta = choice.delta(reader.read(output.text, finish_reason))
        if not (delta or finish_reason or self._has_logprobs):
            return None
        if finish_reason == "stop" and reader.calls and not reader.is_in_a_call:
            finish_reason = "tool_calls"
        entries = [chat_logprob(output.token, self._text)] if self._has_logprobs else []
        return {
            "index": output.index,
            "delta": delta,
            "logprobs": self._logprobs(entries),
            "finish_reason": finish_reason or None,
        }

    def _blank_choice(self, index: int) -> Json:
        return {"index": index, "delta": {"content": ""}, "logprobs": None, "finish_reason": None}

    def _add(self, chunk_choice: Json) -> None:
        choice = self._choices[chunk_choice["index"]]
        choice.add(chunk_choice["delta"])
        choice.finish_reason = chunk_choice["finish_reason"]
        if self._has_logprobs:
            choice.logprobs += map(self._encoded, chunk_choice["logprobs"]["content"])

    def _whole_choices(self) -> list[Json]:
        for choice in self._choices:
            if choice.calls_begun and not choice.message["content"]:
                choice.message["content"] = None
        return [
            {
                "index": index,
                "message": choice.message,
                "logprobs": self._logprobs(choice.logprobs),
                "finish_reason": choice.finish_reason,
            }
            for index, choice in enumerate(self._choices)
        ]

    def _logprobs(self, entries: Sequence[Json | Fragment]) -> Json | None:
        return {"content": entries, "refusal": None} if self._has_logprobs else None

    def _usage(self) -> Json:
        usage = super()._usage()
        if self._generation.call.layout.thinking is not Thinking.NEVER:
            tokens = sum(choice.reader.thinking_tokens for choice in self._choices)
            usage["completion_tokens_details"] = {"reasoning_tokens": tokens}
        return usage
