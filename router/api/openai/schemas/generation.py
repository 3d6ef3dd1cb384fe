"""What every endpoint that generates takes."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from hotstage.config.policy.types import Endpoint
from hotstage.router.api.openai.schemas.values import JsonSchema, TokenCount, TokenId
from hotstage.router.processing.chat.layout import ANY_OBJECT, AnswerSchema
from hotstage.router.processing.validation import Schema

MAX_CHOICES = 128
MAX_BIASES = 1024

StopString = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenKey = Annotated[int, Field(ge=0, lt=2**31, strict=False)]  # JSON's keys are text.
Bias = Annotated[float, Field(ge=-100, le=100)]


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Schema):
    schema_: JsonSchema = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _needs_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError('needs "json_schema": {"schema": ...}')
        return self

    def as_schema(self) -> AnswerSchema | None:
        if self.type == "json_schema" and self.json_schema:
            return AnswerSchema(self.json_schema.schema_, self.json_schema.strict)
        return ANY_OBJECT if self.type == "json_object" else None


class GenerationBody(Schema):
    endpoint: ClassVar[Endpoint]
    # What this endpoint calls these fields, for errors that are found later.
    prompt_field: ClassVar[str]
    schema_field: ClassVar[str] = "response_format"

    unsupported: ClassVar = {
        "best_of": (1,),
        "store": (False,),
        "moderation": (),
        # Other servers' extensions.
        "allowed_token_ids": (),
        "bad_words": ([],),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "include_stop_str_in_output": (False,),
        "prompt_logprobs": (),
        "skip_special_tokens": (True,),
        "structured_outputs": (),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
    }

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: TokenCount | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0  # Both -1 and 0 are in use for "all".
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] = 1.0
    logit_bias: dict[TokenKey, Bias] = {}
    stop: Annotated[list[StopString], Field(max_length=32, fail_fast=True)] = []
    stop_token_ids: Annotated[list[TokenId], Field(max_length=32, fail_fast=True)] = []
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    service_tier: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions.model_validate({})

    @field_validator("stop", mode="before", json_schema_input_type=StopString | list[StopString])
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, biases: object) -> object:
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            raise ValueError(f"has over {MAX_BIASES} tokens")
        return biases

    @property
    def output_limit(self) -> tuple[str, int | None]:
        """The field that limits the answer's tokens, and its value."""
        return "max_tokens", self.max_tokens

    @property
    def alternatives(self) -> int | None:
        """How many to report for each token. None if no logprob is wanted."""
        raise NotImplementedError

    @property
    def answer_schema(self) -> AnswerSchema | None:
        return self.response_format.as_schema() if self.response_format else None
