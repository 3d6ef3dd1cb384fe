"""The reply of the Responses API."""

import itertools
from collections.abc import Iterable

from orjson import Fragment

from hotstage.router import Json
from hotstage.router.api.errors import error_body
from hotstage.router.api.json_lines import json_line
from hotstage.router.api.openai.replies.base import OpenAiReply
from hotstage.router.api.openai.replies.items import CallItem, Item, MessageItem, ReasoningItem
from hotstage.router.api.openai.schemas.responses import ResponsesBody
from hotstage.router.control.events import Output
from hotstage.router.errors import ApiError
from hotstage.router.runtime.generation import Generation
from hotstage.router.runtime.outputs import Delta


class ResponsesReply(OpenAiReply):
    def __init__(self, generation: Generation, body: ResponsesBody) -> None:
        super().__init__(generation)
        self._body = body
        self._items: list[Item] = []  # Only the last is open.
        self._logprobs: list[Fragment] = []  # Of tokens whose text is yet to come.
        self._status = "in_progress"
        self._closing: list[Json] = []  # The events that close the last item.
        self._sequence_numbers = itertools.count()

    async def whole(self) -> Json:
        await self._generation.collect(self._add)
        return self._as_whole()

    def first_events(self) -> bytes:
        response = self._as_whole()
        names = ("response.created", "response.in_progress")
        return self._encode([{"type": name, "response": response} for name in names])

    def events(self, output: Output) -> bytes:
        return self._encode(self._add(self._generation.delta(output)))

    def closing_events(self) -> Iterable[bytes]:
        return (self._encode([event]) for event in self._closing)

    def last_events(self) -> bytes:
        return self._encode([{"type": f"response.{self._status}", "response": self._as_whole()}])

    def error_events(self, error: ApiError) -> bytes:
        closing = self._close_item("incomplete")
        self._status = "failed"
        response = self._as_whole() | {"error": {"code": "server_error", "message": str(error)}}
        # OpenAI's spec has the error's fields in the event, but its clients look under "error".
        reply = error_body(error)
        last = reply["error"] | reply | {"type": "error"}
        return self._encode([*closing, {"type": "response.failed", "response": response}, last])

    def _add(self, delta: Delta) -> list[Json]:
        """Adds a delta to the items, and returns the events that tell of it."""
        for entry in delta.logprobs:
            self._logprobs.append(self._kept_logprob(entry))
        events = self._add_text(ReasoningItem, delta.reasoning) if delta.reasoning else []
        if delta.text:
            events += self._add_text(MessageItem, delta.text)
        for call in delta.tool_calls:
            if call.name:
                events += self._open_item(CallItem(len(self._items), call))
            if call.arguments:
                events += self._items[-1].add(call.arguments, [])
        return events + self._finish(delta.finish_reason) if delta.finish_reason else events

    def _add_text(self, item_type: type[MessageItem | ReasoningItem], text: str) -> list[Json]:
        logprobs, self._logprobs = self._logprobs, []
        if self._items and isinstance(self._items[-1], item_type):
            return self._items[-1].add(text, logprobs)
        return self._open_item(item_type(len(self._items))) + self._items[-1].add(text, logprobs)

    def _finish(self, reason: str) -> list[Json]:
        opening = [] if self._items else self._open_item(MessageItem(0))
        self._status = "incomplete" if reason == "length" else "completed"
        is_in_a_call = isinstance(self._items[-1], CallItem) and reason != "tool_calls"
        self._closing = self._close_item("incomplete" if is_in_a_call else self._status)
        return opening

    def _open_item(self, item: Item) -> list[Json]:
        closing = self._close_item("completed")
        self._items.append(item)
        return closing + item.open()

    def _close_item(self, status: str) -> list[Json]:
        return self._items[-1].close(status) if self._items else []

    def _encode(self, events: list[Json]) -> bytes:
        encoded = b""
        for event in events:
            data = json_line(event | {"sequence_number": next(self._sequence_numbers)})
            encoded += b"event: %s\ndata: %s\n\n" % (event["type"].encode(), data)
        return encoded

    def _as_whole(self) -> Json:
        is_cut_short = self._status == "incomplete"
        response = {
            "id": f"resp_{self._generation.id}",
            "object": "response",
            "created_at": self._created_at,
            **self._model_fields,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_short else None,
            "output": [item.as_json() for item in self._items],
        }
        usage = {} if self._status == "in_progress" else {"usage": self._usage()}
        sampling = self._generation.call.requests[0].sampling  # With the model's defaults.
        used: Json = {"temperature": sampling.temperature, "top_p": sampling.top_p}
        if self._body.service_tier:
            used["service_tier"] = self._service_tier
        return response | usage | used | _settings(self._body)

    def _usage(self) -> Json:
        usage = self._generation.usage()
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }


def _settings(body: ResponsesBody) -> Json:
    """The fields of the request that a response repeats."""
    repeated = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
    repeated |= {"reasoning", "tools"}
    text = body.text.model_dump(by_alias=True, exclude_none=True)
    rest = {"text": text, "tool_choice": _tool_choice(body), "store": False}
    return body.model_dump(include=repeated) | rest


def _tool_choice(body: ResponsesBody) -> str | Json:
    choice = body.tool_choice
    if choice.names is None:
        return choice.mode
    tools = [{"type": "function", "name": name} for name in choice.names]
    if choice.is_one_call:
        return tools[0]
    return {"type": "allowed_tools", "mode": choice.mode, "tools": tools}
