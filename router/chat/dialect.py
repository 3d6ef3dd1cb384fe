"""What a model's chat template knows of tools and thinking, and the prompts that it writes."""

from collections.abc import Sequence

import xxhash

from hotstage.router.chat import plain
from hotstage.router.chat.conversation import Conversation, Tool
from hotstage.router.chat.formats import END_THINK, FORMATS, MISTRAL_FORMATS, THINK, CallFormat
from hotstage.router.chat.layout import Layout, Thinking
from hotstage.router.request import ApiError, Json
from hotstage.router.text import Text

MISTRAL_ID_CHARACTERS = 9
PROBE = Tool(name="probe", description="A probe.", parameters={"properties": {}}, strict=False)
PROBE_MESSAGES: list[Json] = [
    {"role": "user", "content": "Hello"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {
                "id": "0" * MISTRAL_ID_CHARACTERS,
                "type": "function",
                "function": {"name": PROBE.name, "arguments": {}},
            }
        ],
    },
    {"role": "tool", "content": "Done", "tool_call_id": "0" * MISTRAL_ID_CHARACTERS},
]


class Dialect:
    def __init__(self, text: Text) -> None:
        self._text = text
        self._thinks = THINK in text.template_source or END_THINK in text.template_source
        self._own_format = _format_of(text)

    def write(self, conversation: Conversation, schema: Json | None) -> tuple[str, Layout]:
        """The prompt, and what may follow it."""
        messages, tools = conversation.messages, conversation.tools.shown
        if self._own_format is None:
            messages, tools = plain.spell_out(messages, tools), ()
        elif self._own_format in MISTRAL_FORMATS:
            messages = list(map(_with_mistral_ids, messages))
        effort = conversation.reasoning_effort
        variables = self._effort_variables(effort) | conversation.variables
        prompt = self._text.render_chat(messages, _for_template(tools), variables)

        thinking = self._thinking_after(prompt)
        if effort == "none" and thinking is not Thinking.NEVER:
            raise _effort_error("this model's template cannot turn thinking off")
        layout = Layout(
            thinking=thinking,
            schema=schema,
            tools=conversation.tools,
            call_format=self._own_format or plain.FORMAT,
        )
        return prompt, layout

    def _effort_variables(self, effort: str | None) -> Json:
        if effort is None:
            return {}
        if effort != "none" and not self._thinks:
            raise _effort_error("this model does not think")
        return {"enable_thinking": effort != "none", "reasoning_effort": effort}

    def _thinking_after(self, prompt: str) -> Thinking:
        ending = prompt.rstrip()
        if not self._thinks or ending.endswith(END_THINK):
            return Thinking.NEVER
        return Thinking.BEGUN if ending.endswith(THINK) else Thinking.OPTIONAL


def _format_of(text: Text) -> CallFormat | None:
    """Found by having the template write a call."""
    try:
        written = text.render_chat(PROBE_MESSAGES, _for_template([PROBE]), {})
    except ApiError:
        return None
    for known in FORMATS:
        has_tag = not known.hidden_tag or text.added_id(known.hidden_tag) is not None
        if has_tag and known.opening + PROBE.name + known.after_name in written:
            return known
    return None


def _for_template(tools: Sequence[Tool]) -> list[Json] | None:
    return [tool.for_template() for tool in tools] or None


def _with_mistral_ids(message: Json) -> Json:
    """Mistral's templates refuse a call's id unless it is nine letters and digits."""

    def shorten(call_id: str) -> str:
        return xxhash.xxh3_64_hexdigest(call_id.encode())[:MISTRAL_ID_CHARACTERS]

    if "tool_call_id" in message:
        return message | {"tool_call_id": shorten(message["tool_call_id"])}
    if "tool_calls" in message:
        calls = [call | {"id": shorten(call["id"])} for call in message["tool_calls"]]
        return message | {"tool_calls": calls}
    return message


def _effort_error(cause: str) -> ApiError:
    message = f"reasoning_effort: {cause}. Leave it out."
    return ApiError(message, param="reasoning_effort", code="unsupported_parameter")
