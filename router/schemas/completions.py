"""The body of a text completion."""

from pydantic import field_validator

from hotstage.router.schemas.generation import Alternatives, GenerationBody


class CompletionBody(GenerationBody):
    prompt: str | list[int]
    logprobs: Alternatives | None = None

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one_prompt(cls, prompt: object) -> object:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        is_ids = isinstance(prompt, list) and all(type(item) is int for item in prompt)
        if not (is_ids or isinstance(prompt, str)):
            raise ValueError("should be one text or one list of token ids")
        if not prompt:
            raise ValueError("should not be empty")
        return prompt
