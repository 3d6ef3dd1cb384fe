"""Writes prompts with a model's chat template, and finds how the model calls tools and thinks."""

import re
from collections.abc import Sequence
from dataclasses import replace

import xxhash

from hotstage.router import Json
from hotstage.router.errors import ApiError
from hotstage.router.processing.chat.conversation import Conversation, Tool, Transcript
from hotstage.router.processing.chat.layout import AnswerSchema, Layout, Thinking
from hotstage.router.processing.chat.rewrites import Rewrite, plans
from hotstage.router.processing.chat.tool_formats import (
    END_THINK,
    FORMATS,
    MISTRAL_FORMATS,
    QWEN,
    THINK,
    THINKING_TAGS,
    CallFormat,
)
from hotstage.router.processing.chat.tracers import Tracers
from hotstage.router.processing.tokenizer import Tokenizer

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


class ChatFormat:
    """Renders chats with one model's template, and checks that the template drops no text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._thinks = THINK in tokenizer.template_source or END_THINK in tokenizer.template_source
        own_format = _format_of(tokenizer)
        self._call_format = own_format or QWEN
        self._plans = plans(self._call_format, knows_tools=own_format is not None)

    def write(self, conversation: Conversation, schema: AnswerSchema | None) -> tuple[str, Layout]:
        """Returns the prompt, for `Tokenizer.encode_rendered`, and the layout of its answer.

        This is the only way by which a caller's text enters a template.
        """
        effort = conversation.reasoning_effort
        variables = self._effort_variables(effort) | self._tokenizer.mark(conversation.variables)
        transcript = Transcript(
            messages=list(map(self._safe_message, conversation.messages)),
            tools=tuple(map(self._safe_tool, conversation.tools.shown)),
        )
        prompt = self._render_whole(transcript, variables)

        thinking = self._thinking_after(prompt)
        if effort == "none" and thinking is not Thinking.NEVER:
            raise _effort_error("this model's template cannot turn thinking off")
        layout = Layout(
            thinking=thinking,
            schema=schema,
            tools=conversation.tools,
            call_format=self._call_format,
        )
        return prompt, layout

    def _safe_message(self, message: Json) -> Json:
        # Templates look for these tags, to tell an earlier answer from the thinking before it.
        spared = THINKING_TAGS if message["role"] == "assistant" else ()
        content = self._tokenizer.mark(message["content"], spared)
        safe: Json = self._tokenizer.mark(message | {"content": ""}) | {"content": content}
        return _with_mistral_ids(safe) if self._call_format in MISTRAL_FORMATS else safe

    def _safe_tool(self, tool: Tool) -> Tool:
        name, description = self._tokenizer.mark([tool.name, tool.description])
        parameters = self._tokenizer.mark(tool.parameters)
        return replace(tool, name=name, description=description, parameters=parameters)

    def _render_whole(self, transcript: Transcript, variables: Json) -> str:
        """Renders with the first series of rewrites under which the template loses nothing."""
        tracers, refusals = Tracers(transcript), []
        for plan in self._plans:
            try:
                if lost := tracers.lost_in(self._render(tracers.transcript, plan, variables)):
                    raise _loss_error(lost)
                return self._render(transcript, plan, variables)
            except ApiError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _render(self, transcript: Transcript, plan: list[Rewrite], variables: Json) -> str:
        for rewrite in plan:
            transcript = rewrite(transcript)
        tools = _for_template(transcript.tools)
        return self._tokenizer.render_chat(transcript.messages, tools, variables)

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


def _format_of(tokenizer: Tokenizer) -> CallFormat | None:
    """Has the template write a tool call, and returns the known format that it matches."""
    try:
        written = tokenizer.render_chat(PROBE_MESSAGES, _for_template([PROBE]), {})
    except ApiError:
        return None
    for known in FORMATS:
        has_tag = not known.hidden_tag or tokenizer.added_id(known.hidden_tag) is not None
        if has_tag and re.search(known.first_head(PROBE.name), written):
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


def _loss_error(lost: str) -> ApiError:
    message = (
        f"messages: this model's chat template would leave out {lost}. Put that text in a user "
        "message, or set model.chat_template in the policy file."
    )
    return ApiError(message, param="messages", code="invalid_value")


def _effort_error(cause: str) -> ApiError:
    message = f"reasoning_effort: {cause}. Leave it out."
    return ApiError(message, param="reasoning_effort", code="unsupported_parameter")
