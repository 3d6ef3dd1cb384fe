"""The body of a chat completion."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from hotstage.router.schemas.base import Schema
from hotstage.router.schemas.generation import Alternatives, GenerationBody, TokenCount

MAX_MESSAGES = 4096


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        texts = []
        for part in content:
            match part:
                case {"type": "text", "text": str(text)}:
                    texts.append(text)
                case _:
                    raise ValueError('each part must be {"type": "text", "text": "..."}')
        return "\n".join(texts)

    @model_validator(mode="after")
    def _needs_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content}


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @field_validator("top_logprobs")
    @classmethod
    def _needs_logprobs(cls, top_logprobs: int, info: Any) -> int:
        if top_logprobs and not info.data.get("logprobs"):
            raise ValueError("needs logprobs to be true")
        return top_logprobs
