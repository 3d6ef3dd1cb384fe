"""What every endpoint that generates takes."""

from typing import Annotated, ClassVar

from pydantic import Field, field_validator

from hotstage.router.schemas.base import Schema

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


class StreamOptions(Schema):
    include_usage: bool = False


class GenerationBody(Schema):
    unsupported: ClassVar = UNSUPPORTED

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
