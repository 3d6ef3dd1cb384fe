"""Tools for a template that knows none: they, their calls and their results all become text."""

import json
from collections.abc import Sequence

from hotstage.router.chat.conversation import Tool
from hotstage.router.chat.formats import QWEN
from hotstage.router.request import Json

FORMAT = QWEN
INSTRUCTIONS = """\
These tools are at hand, one on each line:
{tools}

To use one, write a call like this, and wait for its result:
{call}
If no tool is needed, answer as usual."""


def spell_out(messages: list[Json], tools: Sequence[Tool]) -> list[Json]:
    turns: list[Json] = []
    previous_role = None
    for message in messages:
        if message["role"] != "tool":
            turns.append(_without_calls(message))
        elif previous_role == "tool":  # Many templates insist that the speakers take turns.
            turns[-1]["content"] += "\n" + _result(message)
        else:
            turns.append({"role": "user", "content": _result(message)})
        previous_role = message["role"]
    if tools:
        # Into the first message, whatever its role, since some templates take no system message.
        turns[0]["content"] = f"{_instructions(tools)}\n\n{turns[0]['content']}"
    return turns


def _instructions(tools: Sequence[Tool]) -> str:
    lines = (_as_json(tool.for_template()["function"]) for tool in tools)
    return INSTRUCTIONS.format(tools="\n".join(lines), call=FORMAT.write("TOOL", "{...}"))


def _without_calls(message: Json) -> Json:
    turn = dict(message)
    functions = [call["function"] for call in turn.pop("tool_calls", ())]
    calls = [FORMAT.write(f["name"], _as_json(f["arguments"])) for f in functions]
    turn["content"] = "\n".join(filter(None, [turn["content"], *calls]))
    return turn


def _result(message: Json) -> str:
    return f"<tool_response>\n{message['content']}\n</tool_response>"


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
