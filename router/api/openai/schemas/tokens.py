"""The bodies of /tokenize and /detokenize."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from hotstage.router.api.openai.schemas.chat import ChatPrompt, Messages
from hotstage.router.api.openai.schemas.values import TokenId
from hotstage.router.errors import invalid
from hotstage.router.processing.validation import Schema


class TokenizeBody(ChatPrompt):
    unsupported: ClassVar = {
        "add_generation_prompt": (True,),
        "chat_template": (),
        "continue_final_message": (False,),
    }

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True  # To a prompt. A chat has those that its template writes.
    messages: Messages = []

    @model_validator(mode="after")
    def _needs_one_input(self) -> Self:
        if (self.prompt is not None) == bool(self.messages):
            raise invalid("prompt", "give either this or messages")
        return self

    @property
    def prompt_field(self) -> str:
        return "messages" if self.prompt is None else "prompt"

    @property
    def prompt_characters(self) -> int:
        return super().prompt_characters if self.prompt is None else len(self.prompt)


class DetokenizeBody(Schema):
    model: str | None = None
    tokens: Annotated[list[TokenId], Field(fail_fast=True)]
