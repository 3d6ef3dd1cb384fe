"""The plain kinds of value in a policy file: how each is read, stated in the schema and printed."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from hotstage.config.policy import readers
from hotstage.config.policy.kinds import (
    JsonSchema,
    ValueKind,
    by_name,
    list_of,
    not_empty,
    one_or_more,
    or_shorthand,
)
from hotstage.config.policy.names import ANY_ORIGIN, MAX_NAME_CHARACTERS, without_secrets


def choice(*words: str) -> ValueKind:
    """One of these words, in any spelling."""
    return meaning_of({word: word for word in words})


def meaning_of(meanings: Mapping[str, object]) -> ValueKind:
    """One of these words, in any spelling, which stands for its value in `meanings`."""
    # The enum is what an editor offers as completions.
    forms = [{"enum": list(meanings)}, _matching(_any_spelling(*meanings))]
    return ValueKind(partial(readers.read_choice, meanings=meanings), forms)


def count_from(least: int) -> ValueKind:
    return ValueKind(
        partial(readers.read_count, least=least), [{"type": "integer", "minimum": least}]
    )


def number(expected: str, **bounds: float) -> ValueKind:
    """`expected` puts the bounds into words, for an error."""
    read = partial(readers.read_number, bounds=bounds, expected=expected)
    return ValueKind(read, [{"type": "number", **bounds}], "{:g}".format)


def share(expected: str, percent_pattern: str, **bounds: float) -> ValueKind:
    """A fraction, which may also be written as a percentage."""
    read = partial(readers.read_share, bounds=bounds, expected=expected)
    forms = [{"type": "number", **bounds}, _matching(rf"{percent_pattern}\s*%")]
    return ValueKind(read, forms, lambda fraction: f"{fraction * 100:g}%")


def or_keyword(kind: ValueKind, keyword: str, meaning: object) -> ValueKind:
    """A value of this kind, or else the keyword, which stands for `meaning`."""
    read = partial(readers.read_or_keyword, keyword=keyword, meaning=meaning, read=kind.read)
    forms = kind.forms + meaning_of({keyword: meaning}).forms
    return replace(kind, read=read, forms=forms, unset=keyword)


def _any_spelling(*words: str) -> str:
    """A pattern for these words in any letter case. JSON Schema's patterns have no such flag."""

    def either_way(char: str) -> str:
        if char.isalpha():
            return f"[{char}{char.upper()}]"
        return "[-_]" if char == "-" else char

    return "(?:" + "|".join("".join(map(either_way, word)) for word in words) + ")"


def _matching(pattern: str) -> JsonSchema:
    return {"type": "string", "pattern": f"^{pattern}$"}


def _show_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:g}ms"
    if seconds % 3600 == 0:
        return f"{seconds / 3600:g}h"
    if seconds % 60 == 0:
        return f"{seconds / 60:g}m"
    return f"{seconds:g}s"


def _show_size(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:g}GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:g}MB"


def _show_headers(headers: dict[str, tuple[str, ...]]) -> str:
    return ", and ".join(
        f"header {name} is {'(hidden)' if _SECRET_HEADER.search(name) else ' or '.join(wanted)}"
        for name, wanted in headers.items()
    )


def _show_key_count(digests: tuple[str, ...]) -> str:
    return "1 key" if len(digests) == 1 else f"{len(digests) or 'no'} keys"


_SECRET_HEADER = re.compile("authorization|cookie|key|secret|token")
_NOT_ZERO = "(?=[0-9.]*[1-9])"
_DURATION = rf"{readers.DECIMAL}\s*{_any_spelling(*readers.SECONDS_PER_UNIT)}"
_SIZE = rf"{readers.DECIMAL}\s*{_any_spelling(*readers.BYTES_PER_UNIT)}"
_UNDER_100 = r"(?:[0-9]{1,2}(?:\.[0-9]+)?|\.[0-9]+)"
_UP_TO_100 = rf"{_NOT_ZERO}(?:{_UNDER_100}|100(?:\.0+)?)"
_REDIS_URL = _any_spelling("redis://", "rediss://", "env:") + ".+"
_SCALAR: JsonSchema = {"type": ["string", "number", "boolean"], "minLength": 1}
_FLAG = meaning_of(
    {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}
)

WORD = ValueKind(readers.read_word, [_SCALAR])
LOWER_WORDS = one_or_more(ValueKind(readers.read_lower_word, [_SCALAR]))
LONG_TEXT = ValueKind(readers.read_as_typed, [_SCALAR], lambda text: f"{len(text)} characters")
NAME = ValueKind(readers.read_name, [_matching(readers.NAME)])
TENANT_NAME = ValueKind(readers.read_tenant_name, [_SCALAR | {"maxLength": MAX_NAME_CHARACTERS}])
_ORIGIN = ValueKind(readers.read_origin, [_matching(readers.ORIGIN), {"const": ANY_ORIGIN}])
ORIGINS = or_shorthand(
    list_of(_ORIGIN), _ORIGIN, lambda typed: [typed] if isinstance(typed, str) else typed
)
REDIS_URL = ValueKind(readers.read_redis_url, [_matching(_REDIS_URL)], without_secrets)
API_KEYS = replace(one_or_more(ValueKind(readers.api_key_digest, [_SCALAR])), show=_show_key_count)
_HEADER_NAME = ValueKind(readers.read_header_name, [_matching(readers.HEADER_NAME)])
_HEADERS = not_empty(by_name(_HEADER_NAME, LOWER_WORDS), minProperties=1)
HEADERS = replace(_HEADERS, show=_show_headers)
FLAG = replace(_FLAG, forms=[{"type": "boolean"}, *_FLAG.forms])

COUNT = count_from(1)
SIZE = ValueKind(readers.read_size_bytes, [_matching(_NOT_ZERO + _SIZE)], _show_size)
DURATION = ValueKind(readers.duration_s, [_matching(_DURATION)], _show_duration)
TARGET = ValueKind(readers.read_target, [_matching(_NOT_ZERO + _DURATION)], _show_duration)
PERCENTILE = number("at least 50 and under 100", minimum=50, exclusiveMaximum=100)
WEIGHT = number("a number of 0.001 or more", minimum=0.001)
TIME_SHARE = share("from 0 to under 1", _UNDER_100, minimum=0, exclusiveMaximum=1)
POOL_SHARE = share("above 0 and at most 1", _UP_TO_100, exclusiveMinimum=0, maximum=1)
