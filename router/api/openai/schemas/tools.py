"""Tools, the choice among them, and the calls of earlier turns."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import orjson
import pydantic_core
from pydantic import BeforeValidator, Field

from hotstage.router import Json
from hotstage.router.api.openai.schemas.values import JsonSchema
from hotstage.router.errors import invalid
from hotstage.router.processing.chat.conversation import Tool, ToolUse
from hotstage.router.processing.validation import Schema

MAX_TOOLS = 128
MAX_TOOLS_BYTES = 256 << 10

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Mode = Literal["none", "auto", "required"]


class Function(Schema):
    name: ToolName
    description: str = ""
    parameters: JsonSchema = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class ToolChoice(Schema):
    mode: Mode = "auto"
    names: Annotated[list[str], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    is_one_call: bool = False


def _read_choice(choice: object) -> Json:
    """Chat nests what the Responses API writes flat. Both forms are taken."""
    match choice:
        case "none" | "auto" | "required":
            return {"mode": choice}
        case {"type": "function"}:
            return {"mode": "required", "names": [_name_in(choice)], "is_one_call": True}
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}} | {
            "type": "allowed_tools",
            "mode": "auto" | "required" as mode,
            "tools": list(tools),
        }:
            return {"mode": mode, "names": list(map(_name_in, tools))}
    raise ValueError('should be "none", "auto", "required", a function or allowed_tools')


def _name_in(tool: object) -> str:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    raise ValueError("names no function")


AnyToolChoice = Annotated[
    ToolChoice, BeforeValidator(_read_choice, json_schema_input_type=Mode | Json)
]


def tool_use(functions: Sequence[Function], choice: ToolChoice | None, parallel: bool) -> ToolUse:
    choice = choice or ToolChoice.model_validate({})
    tools = {
        f.name: Tool(
            name=f.name, description=f.description, parameters=f.parameters, strict=f.strict
        )
        for f in functions
    }
    if len(tools) < len(functions):
        raise invalid("tools", "two have the same name. Rename one")
    if len(orjson.dumps(list(tools.values()))) > MAX_TOOLS_BYTES:
        raise invalid("tools", f"together they are over {MAX_TOOLS_BYTES >> 10} KiB. Send fewer")
    if choice.mode == "none":
        return ToolUse(is_forbidden=bool(tools))
    names = dict.fromkeys(tools if choice.names is None else choice.names)
    for name in names:
        if name not in tools:
            raise invalid("tool_choice", f"{name!r:.200} is not among the tools. Add it there")
    if choice.mode == "required" and not names:
        raise invalid("tool_choice", "requires a call, but there is no tool. Give some")
    return ToolUse(
        shown=tuple(tools.values()),
        allowed=tuple(tools[name] for name in names),
        is_required=choice.mode == "required",
        allows_several=parallel and not choice.is_one_call,
    )


def call_for_template(call_id: str, name: str, arguments: str) -> Json:
    """Templates expect the arguments as an object. Those of a call cut short stay text."""
    try:
        parsed: Any = pydantic_core.from_json(arguments or "{}")
    except ValueError:
        parsed = arguments
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": parsed}}
