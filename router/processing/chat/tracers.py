"""Finds out whether a template would leave out part of a conversation.

Searching a prompt for the caller's own text would prove little: a short text may be there by
chance, and a template may escape a long one. So the template is run on a conversation of the
same shape, in which each piece of text is a tracer that occurs nowhere else.
"""

import re
from dataclasses import replace

from hotstage.router import Json
from hotstage.router.processing.chat.conversation import Tool, Transcript

TRACER = re.compile(r"tracer\d+x")


class Tracers:
    """A transcript with tracers for its text, apart from speakers' names and earlier reasoning.

    Templates omit those two by design.
    """

    def __init__(self, original: Transcript) -> None:
        self._places: dict[str, str] = {}  # What each tracer stands for.
        self.transcript = Transcript(
            messages=list(map(self._message, original.messages)),
            tools=tuple(map(self._tool, original.tools)),
        )

    def lost_in(self, prompt: str) -> str | None:
        """Describes the first piece of text whose tracer the prompt lacks. None if it has all."""
        found = set(TRACER.findall(prompt))
        return next((place for tracer, place in self._places.items() if tracer not in found), None)

    def _message(self, message: Json) -> Json:
        traced = dict(message)
        traced["content"] = self._text(message["content"], f"a {message['role']} message")
        if "reasoning_content" in message:
            traced["reasoning_content"] = "Reasoning"
        if "tool_calls" in message:
            traced["tool_calls"] = list(map(self._call, message["tool_calls"]))
        return traced

    def _call(self, call: Json) -> Json:
        place, arguments = "an earlier tool call", call["function"]["arguments"]
        if arguments:
            tracer = self._new(place)
            arguments = {"value": tracer} if isinstance(arguments, dict) else tracer
        return call | {"function": {"name": self._new(place), "arguments": arguments}}

    def _tool(self, tool: Tool) -> Tool:
        place, parameters = "a tool's definition", tool.parameters
        if parameters.get("properties"):
            described = {"type": "string", "description": self._new(place)}
            parameters = {"type": "object", "properties": {self._new(place): described}}
        description = self._text(tool.description, place)
        return replace(tool, name=self._new(place), description=description, parameters=parameters)

    def _text(self, text: str, place: str) -> str:
        return self._new(place) if text.strip() else text

    def _new(self, place: str) -> str:
        tracer = f"tracer{len(self._places)}x"
        self._places[tracer] = place
        return tracer
