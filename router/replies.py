"""OpenAI's reply formats, for chat and for text completions."""

import time
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import orjson

from hotstage.router.events import Output
from hotstage.router.generation import Generation
from hotstage.router.request import ApiError
from hotstage.router.text import Text

Json = dict[str, Any]


def as_event(content: Json) -> bytes:
    return b"data: %s\n\n" % orjson.dumps(content)


def error_reply(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


class Reply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, generation: Generation, model: str, text: Text) -> None:
        self._generation = generation
        self._text = text
        self._has_logprobs = generation.request.sampling.HasField("logprobs")
        self._is_under_way = False
        self._head = {
            "id": f"{self.id_prefix}-{generation.request.id}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> Json:
        outputs = []
        while more := await self._generation.read():
            outputs += more
        text = "".join(output.text for output in outputs)
        choice = self._choice(self._whole_text(text), outputs)
        rest = {"object": self.whole_object, "choices": [choice], "usage": self._usage()}
        return self._head | rest

    def event(self, output: Output) -> bytes:
        """One token of a stream. Empty if it has nothing to say."""
        if self._is_under_way and not (output.finish_reason or self._has_logprobs):
            # Most events differ only in their text, so the rest of them is encoded once.
            before, _, after = self._empty_event
            return before + orjson.dumps(output.text) + after if output.text else b""
        event = as_event(self._chunk(output.text, [output]))
        self._is_under_way = True
        return event

    @cached_property
    def _empty_event(self) -> tuple[bytes, bytes, bytes]:
        return as_event(self._chunk("", outputs=[])).rpartition(b'""')

    def _chunk(self, text: str, outputs: list[Output]) -> Json:
        return self._head | {"choices": [self._choice(self._chunk_text(text), outputs)]}

    def usage_event(self) -> bytes:
        return as_event(self._head | {"choices": [], "usage": self._usage()})

    def _choice(self, text_fields: Json, outputs: list[Output]) -> Json:
        return {
            "index": 0,
            **text_fields,
            "logprobs": self._logprobs(outputs) if self._has_logprobs else None,
            "finish_reason": "".join(output.finish_reason for output in outputs) or None,
        }

    def _usage(self) -> Json:
        prompt, completion = (
            len(self._generation.request.prompt_ids),
            self._generation.output_tokens,
        )
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }

    @abstractmethod
    def _whole_text(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_text(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, outputs: list[Output]) -> Json: ...


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _chunk_text(self, text: str) -> Json:
        if self._is_under_way:
            return {"delta": {"content": text}}
        return {"delta": {"role": "assistant", "content": text}}

    def _logprobs(self, outputs: list[Output]) -> Json:
        content = []
        for output in outputs:
            token = output.token
            top = list(map(self._describe, token.top_ids, token.top_logprobs))
            content.append(self._describe(token.id, token.logprob) | {"top_logprobs": top})
        return {"content": content, "refusal": None}

    def _describe(self, token_id: int, logprob: float) -> Json:
        return {
            "token": self._text.token_text(token_id),
            "logprob": logprob,
            "bytes": list(self._text.token_bytes(token_id)),
        }


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _offset = 0

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    _chunk_text = _whole_text

    def _logprobs(self, outputs: list[Output]) -> Json:
        tokens = [output.token for output in outputs]
        names = [self._text.token_text(token.id) for token in tokens]
        offsets, tops = [], []
        for token, name in zip(tokens, names, strict=True):
            offsets.append(self._offset)
            self._offset += len(self._text.token_bytes(token.id).decode(errors="ignore"))
            top: dict[str, float] = {}
            for token_id, logprob in zip(token.top_ids, token.top_logprobs, strict=True):
                top.setdefault(self._text.token_text(token_id), logprob)  # The better twin stays.
            top.setdefault(name, token.logprob)
            tops.append(top)
        return {
            "tokens": names,
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": tops,
            "text_offset": offsets,
        }
