"""The fields that every endpoint that generates takes."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from hotstage.config.policy.types import Endpoint
from hotstage.router.processing.chat.layout import ANY_OBJECT, AnswerSchema
from hotstage.router.processing.inputs import GenerationRequest
from hotstage.router.processing.params import CacheSalt, JsonSchema, SamplingParams, TokenCount
from hotstage.router.processing.validation import Schema
from hotstage.router.runtime.classify import Envelope

FIELD_NAMES = {"json_schema": "response_format"}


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


class GenerationBody(SamplingParams):
    endpoint: ClassVar[Endpoint]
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
    max_tokens: TokenCount | None = None
    response_format: ResponseFormat | None = None
    cache_salt: CacheSalt = ""
    service_tier: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @abstractmethod
    def request(self) -> GenerationRequest: ...

    def envelope(self, headers: Mapping[str, str], route_name: str | None) -> Envelope:
        return Envelope(
            endpoint=self.endpoint,
            headers=headers,
            route_name=route_name,
            service_tier=self.service_tier,
            stream=self.stream,
        )

    @property
    def answer_schema(self) -> AnswerSchema | None:
        return self.response_format.as_schema() if self.response_format else None
