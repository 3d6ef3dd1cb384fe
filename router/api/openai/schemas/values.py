"""The forms of content and of a tool choice, which chat and the Responses API both take."""

from typing import Annotated

from pydantic import BeforeValidator

from hotstage.router import Json
from hotstage.router.processing.params import ToolChoice, ToolMode

TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")


def _join_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        match part:
            case {"type": kind, "text": str(text)} if kind in TEXT_PARTS:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case _:
                raise ValueError('each part must be text, as in {"type": "text", "text": "..."}')
    return "\n".join(texts)


def _read_choice(choice: object) -> Json:
    """Reads a tool choice in chat's nested form, or in the Responses API's flat one."""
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


Content = Annotated[str, BeforeValidator(_join_parts, json_schema_input_type=str | list[Json])]
AnyToolChoice = Annotated[
    ToolChoice, BeforeValidator(_read_choice, json_schema_input_type=ToolMode | Json)
]
