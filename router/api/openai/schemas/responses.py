"""The body of a response. The caller sends the whole conversation each time."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from hotstage.config.policy.types import Endpoint
from hotstage.router import Json
from hotstage.router.api.openai.schemas.chat import MAX_MESSAGES, template_role
from hotstage.router.api.openai.schemas.generation import GenerationBody
from hotstage.router.api.openai.schemas.tools import (
    MAX_TOOLS,
    AnyToolChoice,
    Function,
    call_for_template,
    tool_use,
)
from hotstage.router.api.openai.schemas.values import (
    Alternatives,
    Content,
    Effort,
    JsonSchema,
    SmallObject,
    TokenCount,
)
from hotstage.router.errors import invalid
from hotstage.router.processing.chat.conversation import Conversation
from hotstage.router.processing.chat.layout import ANY_OBJECT, AnswerSchema
from hotstage.router.processing.validation import Schema

LOGPROBS = "message.output_text.logprobs"
FIELDS_OF_ITEMS = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name"),
    "function_call_output": ("call_id", "output"),
}


class Item(Schema):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "assistant"
    content: Content = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Content = ""

    @model_validator(mode="after")
    def _needs_fields(self) -> Self:
        for field in FIELDS_OF_ITEMS[self.type]:
            if field not in self.model_fields_set:
                raise ValueError(f"a {self.type} needs {field}")
        return self


class FunctionTool(Schema):
    type: Literal["function"]


class ResponsesTool(Function, FunctionTool):
    """In this order, a tool of another type is refused for that, not for lacking a name."""


class TextFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "answer"
    schema_: JsonSchema | None = Field(default=None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _needs_schema(self) -> Self:
        if self.type == "json_schema" and self.schema_ is None:
            raise ValueError("needs a schema")
        return self


class TextOptions(Schema):
    format: TextFormat = TextFormat.model_validate({"type": "text"})
    verbosity: Literal["medium"] = "medium"


class Reasoning(Schema):
    effort: Effort | None = None


class ResponsesBody(GenerationBody):
    endpoint: ClassVar[Endpoint] = "responses"
    prompt_field: ClassVar = "input"
    schema_field: ClassVar = "text.format"
    unsupported: ClassVar = GenerationBody.unsupported | {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "previous_response_id": (),
        "prompt": (),
        "truncation": ("disabled",),
        # Chat's fields, which have no meaning or another name here.
        "max_tokens": (),
        "n": (1,),
        "response_format": (),
    }

    input: Annotated[list[Item], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    include: Annotated[list[str], Field(fail_fast=True)] = []
    top_logprobs: Alternatives = 0
    text: TextOptions = TextOptions.model_validate({})
    tools: Annotated[list[ResponsesTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: AnyToolChoice | None = None
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning.model_validate({})
    chat_template_kwargs: SmallObject = {}
    metadata: SmallObject = {}

    @field_validator("input", mode="before", json_schema_input_type=str | list[Item])
    @classmethod
    def _as_items(cls, items: object) -> object:
        return [{"role": "user", "content": items}] if isinstance(items, str) else items

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and LOGPROBS not in self.include:
            raise invalid("top_logprobs", f"needs {LOGPROBS!r} in include")
        return self

    @property
    def output_limit(self) -> tuple[str, int | None]:
        return "max_output_tokens", self.max_output_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if LOGPROBS in self.include else None

    @property
    def answer_schema(self) -> AnswerSchema | None:
        wanted = self.text.format
        if wanted.type == "json_schema" and wanted.schema_ is not None:
            return AnswerSchema(wanted.schema_, bool(wanted.strict))
        return ANY_OBJECT if wanted.type == "json_object" else None

    @property
    def prompt_characters(self) -> int:
        fields = ((i.content, i.call_id, i.name, i.arguments, i.output) for i in self.input)
        return len(self.instructions or "") + sum(len(text) for texts in fields for text in texts)

    def conversation(self) -> Conversation:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            _add(item, messages)
        return Conversation(
            messages=messages,
            tools=tool_use(self.tools, self.tool_choice, self.parallel_tool_calls),
            reasoning_effort=self.reasoning.effort,
            variables=self.chat_template_kwargs,
        )


def _add(item: Item, messages: list[Json]) -> None:
    """The assistant's thinking, text and calls are items here, but one message to a template."""
    if item.type == "function_call_output":
        messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
        return
    if item.type == "message" and item.role != "assistant":
        messages.append({"role": template_role(item.role), "content": item.content})
        return
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    turn = messages[-1]
    if item.type == "function_call":
        call = call_for_template(item.call_id, item.name, item.arguments)
        turn.setdefault("tool_calls", []).append(call)
    else:
        field = "content" if item.type == "message" else "reasoning_content"
        turn[field] = "\n".join(filter(None, [turn.get(field), item.content]))
