"""Ways to rewrite a conversation for a template that would refuse it, or leave part of it out.

Each rewrite keeps all of the text, and returns a new transcript.
"""

import itertools
import json
from collections.abc import Callable
from dataclasses import replace

from hotstage.router import Json
from hotstage.router.processing.chat.conversation import Transcript
from hotstage.router.processing.chat.tool_formats import CallFormat

Rewrite = Callable[[Transcript], Transcript]

INSTRUCTIONS = """\
These tools are at hand, one on each line:
{tools}

To use one, write a call like this, and wait for its result:
{call}
If no tool is needed, answer as usual."""


def plans(call_format: CallFormat, knows_tools: bool) -> list[list[Rewrite]]:
    """The series of rewrites to try, with the one that changes least first."""

    def calls(transcript: Transcript) -> Transcript:
        return spell_out_calls(transcript, call_format)

    def tools(transcript: Transcript) -> Transcript:
        return spell_out_tools(transcript, call_format)

    as_sent: list[Rewrite] = []
    one_system: list[Rewrite] = [gather_system, join_neighbours]
    no_system: list[Rewrite] = [gather_system, system_as_user, join_neighbours]
    shapes = [as_sent, one_system, no_system]
    as_text = [[calls, *shape, tools] for shape in shapes]
    if not knows_tools:
        return as_text
    return [
        *shapes,
        *([*shape, split_calls] for shape in shapes),
        *([calls, *shape] for shape in shapes),
        *as_text,
    ]


def gather_system(transcript: Transcript) -> Transcript:
    """Moves every system message to the front."""
    messages = sorted(transcript.messages, key=lambda message: message["role"] != "system")
    return replace(transcript, messages=messages)


def system_as_user(transcript: Transcript) -> Transcript:
    messages = [m | {"role": "user"} if m["role"] == "system" else m for m in transcript.messages]
    return replace(transcript, messages=messages)


def join_neighbours(transcript: Transcript) -> Transcript:
    """Joins consecutive messages of one role, since many templates insist that roles alternate."""
    messages: list[Json] = []
    for role, group in itertools.groupby(transcript.messages, key=lambda message: message["role"]):
        neighbours = list(group)
        if role == "tool":
            messages += neighbours
            continue
        texts = [message["content"] for message in neighbours if message["content"]]
        joined = neighbours[-1] | {"content": "\n\n".join(texts)}
        if calls := [call for message in neighbours for call in message.get("tool_calls", ())]:
            joined["tool_calls"] = calls
        messages.append(joined)
    return replace(transcript, messages=messages)


def split_calls(transcript: Transcript) -> Transcript:
    """Gives each call a message of its own, after the text that came with it."""
    messages: list[Json] = []
    for message in transcript.messages:
        text, calls = _without_calls(message), message.get("tool_calls", ())
        if text["content"] or not calls:
            messages.append(text)
        messages += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
    return replace(transcript, messages=messages)


def spell_out_calls(transcript: Transcript, call_format: CallFormat) -> Transcript:
    """Earlier calls become the assistant's text, and their results the user's."""
    messages: list[Json] = []
    for role, group in itertools.groupby(transcript.messages, key=lambda message: message["role"]):
        if role == "tool":
            results = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in group)
            messages.append({"role": "user", "content": "\n".join(results)})
        else:
            messages += [_with_calls_as_text(message, call_format) for message in group]
    return replace(transcript, messages=messages)


def spell_out_tools(transcript: Transcript, call_format: CallFormat) -> Transcript:
    """The tools are described in the first message, whatever its role."""
    if not transcript.tools:
        return transcript
    lines = (_as_json(tool.for_template()["function"]) for tool in transcript.tools)
    text = INSTRUCTIONS.format(tools="\n".join(lines), call=call_format.write("TOOL", "{...}"))
    first, *rest = transcript.messages
    return Transcript(messages=[first | {"content": f"{text}\n\n{first['content']}"}, *rest])


def _with_calls_as_text(message: Json, call_format: CallFormat) -> Json:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [call_format.write(f["name"], _as_json(f["arguments"])) for f in functions]
    content = "\n".join(filter(None, [message["content"], *calls]))
    return _without_calls(message) | {"content": content}


def _without_calls(message: Json) -> Json:
    return {field: value for field, value in message.items() if field != "tool_calls"}


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
