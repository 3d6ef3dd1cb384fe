"""The kinds of value in a policy file: how each is read, and how the JSON Schema states it.

Every scalar arrives as the text that was typed. A reader raises ValueError with the cure.
"""

import math
import os
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import partial
from typing import Annotated, Any, Literal, TypeVar, get_args
from urllib.parse import urlsplit

from pydantic import BeforeValidator, GetPydanticSchema, PlainValidator

from hotstage.engine.interface import BackendName, ProductsName, Quantization
from hotstage.kv_transfer.layout import TransportChoice
from hotstage.policy.names import MAX_NAME_CHARACTERS, fold, key_digest, suggest
from hotstage.policy.types import (
    ENDPOINT_PATHS,
    Endpoint,
    OnOverload,
    Order,
    PrefixCache,
    Scheduling,
    Speculation,
)

JsonSchema = dict[str, Any]
T = TypeVar("T")

AUTO = "auto"
NONE = "none"

SECONDS_PER_UNIT = {
    **dict.fromkeys(["ms", "msec", "millisecond", "milliseconds"], Decimal("0.001")),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], Decimal(1)),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], Decimal(60)),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], Decimal(3600)),
}

_DECIMAL = r"(?:[0-9]{1,15}(?:\.[0-9]+)?|\.[0-9]+)"
_NAME = rf"[a-z][a-z0-9_-]{{0,{MAX_NAME_CHARACTERS - 1}}}"
_HEADER_NAME = r"[A-Za-z0-9!#$%&'*+.^_`|~-]+"


def _text(value: object) -> str:
    if value is None or (isinstance(value, str) and not value.strip()):
        raise ValueError("needs a value")
    if not isinstance(value, str):
        raise ValueError("expected one plain value; quote it if it starts with {, [ or !")
    return str(value)


def _word(value: object) -> str:
    return _text(value).strip()


def _lower_word(value: object) -> str:
    return _word(value).lower()


def duration_s(value: object) -> float:
    typed = _word(value)
    parts = re.fullmatch(rf"({_DECIMAL})\s*([a-z]+)", typed.lower())
    if parts is None or parts[2] not in SECONDS_PER_UNIT:
        raise ValueError(f"{typed} is no duration; write a number and a unit, as in 50ms or 1.5s")
    return float(Decimal(parts[1]) * SECONDS_PER_UNIT[parts[2]])  # So 0.033s equals 33ms.


def _target_seconds(value: object) -> float:
    seconds = duration_s(value)
    if seconds == 0:
        raise ValueError("a target must be above zero")
    return seconds


def _count(value: object, *, least: int) -> int:
    typed = _word(value)
    parts = re.fullmatch(r"\+?([0-9](?:_?[0-9]){0,14})(?:\.0+)?", typed)
    if parts is None or int(parts[1]) < least:
        raise ValueError(f"{typed} is not a whole number of {least} or more")
    return int(parts[1])


def _number(value: object, *, allowed: Callable[[float], bool], expected: str) -> float:
    typed = _word(value)
    try:
        number = float(typed)
    except ValueError:
        number = math.nan
    if not allowed(number):
        raise ValueError(f"{typed} is not {expected}")
    return number


def _share(value: object, *, allowed: Callable[[float], bool], expected: str) -> float:
    percent = re.fullmatch(rf"({_DECIMAL})\s*%", _word(value))
    if percent is not None and allowed(share := float(Decimal(percent[1]) / 100)):
        return share
    return _number(value, allowed=allowed, expected=f"a share {expected}, such as 0.05 or 5%")


def _choice(value: object, *, meanings: Mapping[str, object]) -> object:
    typed = _word(value)
    if fold(typed) not in meanings:
        raise ValueError(f"unknown value {typed}; {suggest(typed, meanings, plural='choices')}")
    return meanings[fold(typed)]


def _or_keyword(value: object, *, keyword: str, read: Callable[[object], object]) -> object:
    if fold(_word(value)) == keyword:
        return keyword
    try:
        return read(value)
    except ValueError as error:
        raise ValueError(f"{error} (or write {keyword})") from None


def _name(value: object) -> str:
    name = _text(value)
    if re.fullmatch(_NAME, name):  # It goes into URLs, headers and metric labels.
        return name
    rule = f"a name is a lower-case word of up to {MAX_NAME_CHARACTERS} letters, digits, - and _"
    nearest = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")
    raise ValueError(f"{rule}; did you mean {nearest}?" if re.fullmatch(_NAME, nearest) else rule)


def _tenant_name(value: object) -> str:
    name = _word(value)
    if len(name) > MAX_NAME_CHARACTERS or not name.isprintable():
        raise ValueError(f"a tenant's name is up to {MAX_NAME_CHARACTERS} printable characters")
    return name


def _header_name(value: object) -> str:
    name = _text(value)
    if not re.fullmatch(_HEADER_NAME, name):
        raise ValueError("not a header's name; write as in `x-app: voice`")
    return name


def _secret(value: object) -> str:
    """As typed, or from the environment variable that `env:NAME` names."""
    if isinstance(value, dict) and list(value) == ["env"]:
        raise ValueError("write env:NAME with no space after the colon")
    typed = _word(value)
    if not typed.lower().startswith("env:"):
        return typed
    name = typed.partition(":")[2].strip()
    secret = os.environ.get(name, "").strip()
    if not secret:
        raise ValueError(f"the environment variable {name} is not set, or is empty; export it")
    return secret


def _redis_url(value: object) -> str:
    url = _secret(value)  # Never quoted back: it may hold a password.
    cure = "write redis://HOST:PORT/DATABASE (rediss:// for TLS), or leave it out for SQLite"
    try:
        parts = urlsplit(url)
        has_address = parts.hostname and parts.port != 0
    except ValueError:
        raise ValueError(f"is not a URL; {cure}") from None
    has_database = re.fullmatch("/?[0-9]*", parts.path)
    if not (parts.scheme in ("redis", "rediss") and has_address and has_database):
        raise ValueError(f"is not a Redis URL; {cure}")
    return parts.geturl()


def api_key_digest(value: object) -> str:
    key = _secret(value)
    if key.lower().startswith("sha256:"):
        digest = key.lower().removeprefix("sha256:")
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise ValueError("sha256: must be followed by 64 hexadecimal digits")
        return digest
    if not re.fullmatch(r"[!-~]+", key):
        raise ValueError("a key is ASCII with no spaces; leave out `Bearer`, and list keys in [ ]")
    return key_digest(key)


def _as_list(value: object) -> object:
    if value is None or value == []:
        raise ValueError("needs a value")
    return value if isinstance(value, list) else [value]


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
    return _kind(partial(_choice, meanings={word: word for word in words}), _words_schema(*words))


def _count_from(least: int) -> GetPydanticSchema:
    return _kind(partial(_count, least=least), {"type": "integer", "minimum": least})


def _keyword_or(
    keyword: str, read: Callable[[object], object], form: JsonSchema
) -> GetPydanticSchema:
    return _kind(partial(_or_keyword, keyword=keyword, read=read), form, _words_schema(keyword))


_NOT_ZERO = "(?=[0-9.]*[1-9])"
_DURATION = rf"{_DECIMAL}\s*{_any_spelling(*SECONDS_PER_UNIT)}"
_UNDER_100 = r"(?:[0-9]{1,2}(?:\.[0-9]+)?|\.[0-9]+)"
_SCALAR: JsonSchema = {"type": ["string", "number", "boolean"], "minLength": 1}
_ENDPOINTS = {name: name for name in get_args(Endpoint)} | ENDPOINT_PATHS
_FLAGS = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}

Text = Annotated[str, _kind(_text, _SCALAR)]
Word = Annotated[str, _kind(_word, _SCALAR)]
LowerWord = Annotated[str, _kind(_lower_word, _SCALAR)]
Name = Annotated[str, _kind(_name, _matching(_NAME))]
TenantName = Annotated[str, _kind(_tenant_name, _SCALAR | {"maxLength": MAX_NAME_CHARACTERS})]
HeaderName = Annotated[str, _kind(_header_name, _matching(_HEADER_NAME))]
KeyDigest = Annotated[str, _kind(api_key_digest, _SCALAR)]
RedisUrl = Annotated[
    str, _kind(_redis_url, _matching(_any_spelling("redis://", "rediss://", "env:") + ".+"))
]

Count = Annotated[int, _count_from(1)]
CountFromZero = Annotated[int, _count_from(0)]
ContextTokens = Annotated[int, _count_from(2)]
PoolTokens = Annotated[int, _count_from(16)]
CountOrAuto = Annotated[
    int | Literal["auto"],
    _keyword_or(AUTO, partial(_count, least=1), {"type": "integer", "minimum": 1}),
]

SecondsOrAuto = Annotated[
    float | Literal["auto"], _keyword_or(AUTO, duration_s, _matching(_DURATION))
]
Target = Annotated[
    float | Literal["none"], _keyword_or(NONE, _target_seconds, _matching(_NOT_ZERO + _DURATION))
]

Percentile = Annotated[
    float,
    _kind(
        partial(_number, allowed=lambda p: 50 <= p < 100, expected="at least 50 and under 100"),
        {"type": "number", "minimum": 50, "exclusiveMaximum": 100},
    ),
]
Weight = Annotated[
    float,
    _kind(
        partial(
            _number, allowed=lambda w: 0.001 <= w < math.inf, expected="a number of 0.001 or more"
        ),
        {"type": "number", "minimum": 0.001},
    ),
]
TimeShare = Annotated[
    float,
    _kind(
        partial(_share, allowed=lambda share: 0 <= share < 1, expected="from 0 to under 1"),
        {"type": "number", "minimum": 0, "exclusiveMaximum": 1},
        _matching(rf"{_UNDER_100}\s*%"),
    ),
]
PoolShare = Annotated[
    float,
    _kind(
        partial(_share, allowed=lambda share: 0 < share <= 1, expected="above 0 and at most 1"),
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        _matching(rf"{_NOT_ZERO}(?:{_UNDER_100}|100(?:\.0+)?)\s*%"),
    ),
]

# These two may be left out, but not left blank.
OptionalCount = Annotated[int | None, _count_from(1)]
OptionalFlag = Annotated[
    bool | None,
    _kind(partial(_choice, meanings=_FLAGS), {"type": "boolean"}, _words_schema(*_FLAGS)),
]

EndpointChoice = Annotated[
    Endpoint, _kind(partial(_choice, meanings=_ENDPOINTS), _words_schema(*_ENDPOINTS))
]
BackendChoice = Annotated[BackendName, _one_of(*get_args(BackendName))]
ProductsChoice = Annotated[ProductsName, _one_of(*get_args(ProductsName))]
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
    BeforeValidator(_as_list),
    GetPydanticSchema(get_pydantic_json_schema=_item_or_list_schema),
]
