"""The body of a chat completion."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from hotstage.config.policy.types import Endpoint
from hotstage.router import Json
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
    SmallObject,
    TokenCount,
)
from hotstage.router.processing.chat.conversation import Conversation
from hotstage.router.processing.validation import Schema

MAX_MESSAGES = 4096


class CalledFunction(Schema):
    name: str
    arguments: str = ""


class ToolCall(Schema):
    id: str = ""
    function: CalledFunction


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str = ""
    reasoning: str = ""
    reasoning_content: str = ""  # The same, as some clients call it.
    tool_calls: Annotated[list[ToolCall], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_call_id: str = ""

    @model_validator(mode="after")
    def _needs_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self

    @property
    def characters(self) -> int:
        functions = [call.function for call in self.tool_calls]
        texts = [self.content, self.name, self.reasoning, self.reasoning_content, self.tool_call_id]
        texts += [call.id for call in self.tool_calls]
        return sum(map(len, texts)) + sum(len(f.name) + len(f.arguments) for f in functions)

    def for_template(self) -> Json:
        message: Json = {"role": template_role(self.role), "content": self.content}
        if self.name:
            message["name"] = self.name
        if reasoning := self.reasoning or self.reasoning_content:
            message["reasoning_content"] = reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                call_for_template(call.id, call.function.name, call.function.arguments)
                for call in self.tool_calls
            ]
        if self.role == "tool":
            message["tool_call_id"] = self.tool_call_id
        return message


def template_role(role: str) -> str:
    return "system" if role == "developer" else role


class ChatTool(Schema):
    type: Literal["function"] = "function"
    function: Function


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class ChatPrompt(Schema):
    messages: Messages
    tools: Annotated[list[ChatTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: AnyToolChoice | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: SmallObject = {}

    @property
    def prompt_characters(self) -> int:
        return sum(message.characters for message in self.messages)

    def conversation(self) -> Conversation:
        functions = [tool.function for tool in self.tools]
        return Conversation(
            messages=[message.for_template() for message in self.messages],
            tools=tool_use(functions, self.tool_choice, self.parallel_tool_calls),
            reasoning_effort=self.reasoning_effort,
            variables=self.chat_template_kwargs,
        )


class ChatBody(ChatPrompt, GenerationBody):
    endpoint: ClassVar[Endpoint] = "chat"
    prompt_field: ClassVar = "messages"
    unsupported: ClassVar = GenerationBody.unsupported | {
        "audio": (),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "web_search_options": (),
        # Other servers' extensions.
        "add_generation_prompt": (True,),
        "add_special_tokens": (False,),
        "chat_template": (),
        "continue_final_message": (False,),
        "documents": ([],),
        "echo": (False,),
    }

    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @field_validator("top_logprobs")
    @classmethod
    def _needs_logprobs(cls, top_logprobs: int, info: ValidationInfo) -> int:
        if top_logprobs and not info.data.get("logprobs"):
            raise ValueError("needs logprobs to be true")
        return top_logprobs

    @property
    def output_limit(self) -> tuple[str, int | None]:
        if self.max_completion_tokens:
            return "max_completion_tokens", self.max_completion_tokens
        return "max_tokens", self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None
