"""The kinds of value in a policy file: the reader of each, and how the JSON Schema states it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BeforeValidator, GetPydanticSchema, PlainValidator

from hotstage.config.policy.names import MAX_NAME_CHARACTERS
from hotstage.config.policy.readers import (
    BYTES_PER_UNIT,
    DECIMAL,
    HEADER_NAME,
    NAME,
    ORIGIN,
    SECONDS_PER_UNIT,
    api_key_digest,
    duration_s,
    read_as_typed,
    read_choice,
    read_count,
    read_header_name,
    read_list,
    read_lower_word,
    read_name,
    read_number,
    read_or_keyword,
    read_origin,
    read_redis_url,
    read_share,
    read_size_bytes,
    read_target,
    read_tenant_name,
    read_word,
)
from hotstage.config.policy.types import (
    ANY_ORIGIN,
    ENDPOINT_PATHS,
    Endpoint,
    OnOverload,
    Order,
    PrefixCache,
    Scheduling,
    Speculation,
)
from hotstage.engine.interface import BackendName, MatmulName, Quantization
from hotstage.kv_transfer.layout import TransportChoice

JsonSchema = dict[str, Any]
T = TypeVar("T")

AUTO = "auto"
NONE = "none"


def _any_spelling(*words: str) -> str:
    """A pattern for these words in any letter case. JSON Schema's patterns have no such flag."""

    def either_way(char: str) -> str:
        if char.isalpha():
            return f"[{char}{char.upper()}]"
        return "[-_]" if char == "-" else char

    return "(?:" + "|".join("".join(map(either_way, word)) for word in words) + ")"


def _matching(pattern: str) -> JsonSchema:
    return {"type": "string", "pattern": f"^{pattern}$"}


def _words_schema(*words: str) -> JsonSchema:
    # The enum is what an editor offers as completions.
    return {"anyOf": [{"enum": list(words)}, _matching(_any_spelling(*words))]}


def _kind(read: Callable[[object], object], *forms: JsonSchema) -> GetPydanticSchema:
    """An annotation: `read` reads the value, and the JSON Schema allows any of `forms`."""
    schema = forms[0] if len(forms) == 1 else {"anyOf": list(forms)}
    validator = PlainValidator(lambda value: read(value))
    return GetPydanticSchema(validator.__get_pydantic_core_schema__, lambda *_: dict(schema))


def _one_of(*words: str) -> GetPydanticSchema:
    return _kind(
        partial(read_choice, meanings={word: word for word in words}), _words_schema(*words)
    )


def _count_from(least: int) -> GetPydanticSchema:
    return _kind(partial(read_count, least=least), {"type": "integer", "minimum": least})


def _keyword_or(
    keyword: str, read: Callable[[object], object], form: JsonSchema
) -> GetPydanticSchema:
    return _kind(partial(read_or_keyword, keyword=keyword, read=read), form, _words_schema(keyword))


_NOT_ZERO = "(?=[0-9.]*[1-9])"
_DURATION = rf"{DECIMAL}\s*{_any_spelling(*SECONDS_PER_UNIT)}"
_UNDER_100 = r"(?:[0-9]{1,2}(?:\.[0-9]+)?|\.[0-9]+)"
_SCALAR: JsonSchema = {"type": ["string", "number", "boolean"], "minLength": 1}
_ENDPOINTS = {name: name for name in get_args(Endpoint)} | ENDPOINT_PATHS
_FLAGS = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}

Text = Annotated[str, _kind(read_as_typed, _SCALAR)]
Word = Annotated[str, _kind(read_word, _SCALAR)]
LowerWord = Annotated[str, _kind(read_lower_word, _SCALAR)]
Name = Annotated[str, _kind(read_name, _matching(NAME))]
TenantName = Annotated[str, _kind(read_tenant_name, _SCALAR | {"maxLength": MAX_NAME_CHARACTERS})]
HeaderName = Annotated[str, _kind(read_header_name, _matching(HEADER_NAME))]
KeyDigest = Annotated[str, _kind(api_key_digest, _SCALAR)]
Origin = Annotated[str, _kind(read_origin, _matching(ORIGIN), {"const": ANY_ORIGIN})]
RedisUrl = Annotated[
    str, _kind(read_redis_url, _matching(_any_spelling("redis://", "rediss://", "env:") + ".+"))
]

Count = Annotated[int, _count_from(1)]
CountFromZero = Annotated[int, _count_from(0)]
ContextTokens = Annotated[int, _count_from(2)]
PoolTokens = Annotated[int, _count_from(16)]
CountOrAuto = Annotated[
    int | Literal["auto"],
    _keyword_or(AUTO, partial(read_count, least=1), {"type": "integer", "minimum": 1}),
]

Size = Annotated[
    int,
    _kind(read_size_bytes, _matching(rf"{_NOT_ZERO}{DECIMAL}\s*{_any_spelling(*BYTES_PER_UNIT)}")),
]
SecondsOrAuto = Annotated[
    float | Literal["auto"], _keyword_or(AUTO, duration_s, _matching(_DURATION))
]
Target = Annotated[
    float | Literal["none"], _keyword_or(NONE, read_target, _matching(_NOT_ZERO + _DURATION))
]

Percentile = Annotated[
    float,
    _kind(
        partial(read_number, allowed=lambda p: 50 <= p < 100, expected="at least 50 and under 100"),
        {"type": "number", "minimum": 50, "exclusiveMaximum": 100},
    ),
]
Weight = Annotated[
    float,
    _kind(
        partial(
            read_number,
            allowed=lambda w: 0.001 <= w < math.inf,
            expected="a number of 0.001 or more",
        ),
        {"type": "number", "minimum": 0.001},
    ),
]
TimeShare = Annotated[
    float,
    _kind(
        partial(read_share, allowed=lambda share: 0 <= share < 1, expected="from 0 to under 1"),
        {"type": "number", "minimum": 0, "exclusiveMaximum": 1},
        _matching(rf"{_UNDER_100}\s*%"),
    ),
]
PoolShare = Annotated[
    float,
    _kind(
        partial(read_share, allowed=lambda share: 0 < share <= 1, expected="above 0 and at most 1"),
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        _matching(rf"{_NOT_ZERO}(?:{_UNDER_100}|100(?:\.0+)?)\s*%"),
    ),
]

# These two may be left out, but not left blank.
OptionalCount = Annotated[int | None, _count_from(1)]
OptionalFlag = Annotated[
    bool | None,
    _kind(partial(read_choice, meanings=_FLAGS), {"type": "boolean"}, _words_schema(*_FLAGS)),
]

EndpointChoice = Annotated[
    Endpoint, _kind(partial(read_choice, meanings=_ENDPOINTS), _words_schema(*_ENDPOINTS))
]
BackendChoice = Annotated[BackendName, _one_of(*get_args(BackendName))]
MatmulChoice = Annotated[MatmulName, _one_of(*get_args(MatmulName))]
KVTransportChoice = Annotated[TransportChoice, _one_of(*get_args(TransportChoice))]
QuantizationChoice = Annotated[Quantization, _one_of(*get_args(Quantization))]
PrefixCacheChoice = Annotated[PrefixCache, _one_of(*get_args(PrefixCache))]
SpeculationChoice = Annotated[Speculation, _one_of(*get_args(Speculation))]
SchedulingChoice = Annotated[Scheduling, _one_of(*get_args(Scheduling))]
OrderChoice = Annotated[Order, _one_of(*get_args(Order))]
OverloadChoice = Annotated[OnOverload, _one_of(*get_args(OnOverload))]
NoneKeyword = Annotated[str, _one_of(NONE)]
AllKeyword = Annotated[str, _one_of("all")]


def _item_or_list_schema(core_schema: Any, handler: Any) -> JsonSchema:
    items = handler(core_schema)
    return {"anyOf": [items["items"], items | {"minItems": 1}]}


OneOrMore = Annotated[
    tuple[T, ...],
    BeforeValidator(read_list),
    GetPydanticSchema(get_pydantic_json_schema=_item_or_list_schema),
]
