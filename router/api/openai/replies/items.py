"""The items of a response's output. Each method returns the events that tell of its change."""

import secrets
from abc import ABC, abstractmethod
from typing import ClassVar

from orjson import Fragment

from hotstage.router import Json
from hotstage.router.runtime.outputs import ToolCallDelta


class Item(ABC):
    id_prefix: ClassVar[str]

    def __init__(self, index: int) -> None:
        self._index = index
        self._id = f"{self.id_prefix}_{secrets.token_hex(12)}"
        self._status = "in_progress"
        self._text = ""

    def open(self) -> list[Json]:
        return [self._item_event("added"), *self._opening_events()]

    def close(self, status: str) -> list[Json]:
        self._status = status
        return [*self._closing_events(), self._item_event("done")]

    def as_json(self) -> Json:
        return {"id": self._id, "status": self._status} | self._fields()

    def _item_event(self, change: str) -> Json:
        event = {"type": f"response.output_item.{change}", "output_index": self._index}
        return event | {"item": self.as_json()}

    def _event(self, kind: str, **fields: object) -> Json:
        return {
            "type": f"response.{kind}",
            "item_id": self._id,
            "output_index": self._index,
        } | fields

    def _opening_events(self) -> list[Json]:
        return []

    @abstractmethod
    def add(self, text: str, logprobs: list[Fragment]) -> list[Json]: ...

    @abstractmethod
    def _closing_events(self) -> list[Json]: ...

    @abstractmethod
    def _fields(self) -> Json: ...


class _ItemWithAPart(Item):
    def _opening_events(self) -> list[Json]:
        return [self._event("content_part.added", content_index=0, part=self._part())]

    def _closing_events(self) -> list[Json]:
        part = self._part()
        whole = {name: value for name, value in part.items() if name in ("text", "logprobs")}
        return [
            self._event(f"{part['type']}.done", content_index=0, **whole),
            self._event("content_part.done", content_index=0, part=part),
        ]

    def _content(self) -> list[Json]:
        """An open item has no content: the client adds the part on `content_part.added`."""
        return [] if self._status == "in_progress" else [self._part()]

    @abstractmethod
    def _part(self) -> Json: ...


class MessageItem(_ItemWithAPart):
    id_prefix = "msg"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._logprobs: list[Fragment] = []

    def add(self, text: str, logprobs: list[Fragment]) -> list[Json]:
        self._text += text
        self._logprobs += logprobs
        return [self._event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)]

    def _part(self) -> Json:
        logprobs = list(self._logprobs)
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": logprobs}

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content()}


class ReasoningItem(_ItemWithAPart):
    id_prefix = "rs"

    def add(self, text: str, logprobs: list[Fragment]) -> list[Json]:
        self._text += text
        return [self._event("reasoning_text.delta", content_index=0, delta=text)]

    def _part(self) -> Json:
        return {"type": "reasoning_text", "text": self._text}

    def _fields(self) -> Json:
        return {"type": "reasoning", "summary": [], "content": self._content()}


class CallItem(Item):
    id_prefix = "fc"

    def __init__(self, index: int, call: ToolCallDelta) -> None:
        super().__init__(index)
        self._name = call.name
        self._call_id = call.id

    def add(self, text: str, logprobs: list[Fragment]) -> list[Json]:
        self._text += text
        return [self._event("function_call_arguments.delta", delta=text)]

    def _closing_events(self) -> list[Json]:
        return [self._event("function_call_arguments.done", name=self._name, arguments=self._text)]

    def _fields(self) -> Json:
        call = {"call_id": self._call_id, "name": self._name, "arguments": self._text}
        return {"type": "function_call"} | call
