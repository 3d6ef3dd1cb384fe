"""The body of a text completion."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from hotstage.config.policy.types import Endpoint
from hotstage.router.api.openai.schemas.generation import GenerationBody
from hotstage.router.api.openai.schemas.values import Alternatives
from hotstage.router.errors import invalid

MAX_CHOICES_IN_ALL = 512

Prompt = str | list[int]


class CompletionBody(GenerationBody):
    endpoint: ClassVar[Endpoint] = "completions"
    prompt_field: ClassVar = "prompt"
    unsupported: ClassVar = GenerationBody.unsupported | {
        "add_special_tokens": (True,),
        "suffix": ("",),
        "tools": ([],),
    }

    prompts: list[Prompt] = Field(alias="prompt")
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    echo: bool = False
    logprobs: Alternatives | None = None

    @field_validator("prompts", mode="plain", json_schema_input_type=Prompt | list[Prompt])
    @classmethod
    def _as_prompts(cls, prompt: object) -> object:
        is_list = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if isinstance(prompt, list) and is_list else [prompt]
        if not all(map(_is_prompt, prompts)):
            raise ValueError("should be a text, a list of token ids, or a list of either")
        if not all(prompts):
            raise ValueError("should not be empty")
        return prompts

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise invalid("max_tokens", "0 needs echo to be true")
        if len(self.prompts) * self.n > MAX_CHOICES_IN_ALL:
            raise invalid("prompt", f"prompts times n is over {MAX_CHOICES_IN_ALL}. Send fewer")
        return self

    @property
    def prompt_characters(self) -> int:
        """Of the longest prompt."""
        return max((len(prompt) for prompt in self.prompts if isinstance(prompt, str)), default=0)

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


def _is_prompt(prompt: object) -> bool:
    return isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})
