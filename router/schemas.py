"""What a caller may ask for. HTTP bodies and gRPC messages both pass through here.

Nulls and unknown fields are ignored. A known field that we cannot honour is refused.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from hotstage.router.request import ApiError

MAX_BODY_BYTES = 8 << 20
MAX_MESSAGES = 4096

# Fields that we cannot honour, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "min_p": (0,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "prompt_logprobs": (),
    "response_format": ({"type": "text"},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "chat_template_kwargs": ({},),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
}

TokenCount = Annotated[int, Field(ge=1)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
StopString = Annotated[str, Field(min_length=1, max_length=256)]


class _Schema(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            raise ValueError("should be an object")
        return {name: value for name, value in fields.items() if value is not None}


class Message(_Schema):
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


class StreamOptions(_Schema):
    include_usage: bool = False


class GenerationBody(_Schema):
    model: str | None = None
    max_tokens: TokenCount | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0  # Both -1 and 0 are in use for "all".
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[StopString], Field(max_length=32)] = []
    ignore_eos: bool = False
    service_tier: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions.model_validate({})

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, fields: object) -> Self:
        if not isinstance(fields, dict):
            raise ApiError("The body must be a JSON object.")
        for name, neutral in UNSUPPORTED.items():
            if fields.get(name) not in (None, *neutral):
                message = f"{name}: not supported. Leave it out."
                raise ApiError(message, param=name, code="unsupported_parameter")
        try:
            return cls.model_validate(fields)
        except ValidationError as invalid:
            raise _explain(invalid) from None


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


def _explain(invalid: ValidationError) -> ApiError:
    error = invalid.errors(include_input=False)[0]
    path = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
    param = "".join(path).removeprefix(".")
    cause = str(error.get("ctx", {}).get("error", error["msg"])).replace(" after validation", "")
    return ApiError(f"{param}: {cause}.", param=param, code="invalid_value")
