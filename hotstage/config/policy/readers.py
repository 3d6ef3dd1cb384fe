"""Reads one value of a policy file, which arrives as the text that was typed.

A reader raises ValueError with the cure.
"""

import contextlib
import math
import os
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from operator import ge, gt, le, lt
from urllib.parse import quote, urlsplit

from hotstage.config.policy.names import ANY_ORIGIN, MAX_NAME_CHARACTERS, fold, key_digest, suggest

SECONDS_PER_UNIT = {
    **dict.fromkeys(["ms", "msec", "millisecond", "milliseconds"], Decimal("0.001")),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], Decimal(1)),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], Decimal(60)),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], Decimal(3600)),
}
BYTES_PER_UNIT: dict[str, int] = {
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", start=1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", start=1)},
}

DECIMAL = r"(?:[0-9]{1,15}(?:\.[0-9]+)?|\.[0-9]+)"
NAME = rf"[a-z][a-z0-9_-]{{0,{MAX_NAME_CHARACTERS - 1}}}"
HEADER_NAME = r"[A-Za-z0-9!#$%&'*+.^_`|~-]+"
ORIGIN = r"([A-Za-z][A-Za-z0-9+.-]*)://([A-Za-z0-9._-]+|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?/?"
BOUNDS = {"minimum": ge, "exclusiveMinimum": gt, "maximum": le, "exclusiveMaximum": lt}
DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def read_as_typed(value: object) -> str:
    if value is None or (isinstance(value, str) and not value.strip()):
        raise ValueError("needs a value")
    if not isinstance(value, str):
        raise ValueError("expected one plain value; quote it if it starts with {, [ or !")
    return str(value)


def read_word(value: object) -> str:
    return read_as_typed(value).strip()


def read_lower_word(value: object) -> str:
    return read_word(value).lower()


def duration_s(value: object) -> float:
    typed = read_word(value)
    parts = re.fullmatch(rf"({DECIMAL})\s*([a-z]+)", typed.lower())
    if parts is None or parts[2] not in SECONDS_PER_UNIT:
        raise ValueError(f"{typed} is no duration; write a number and a unit, as in 50ms or 1.5s")
    return float(Decimal(parts[1]) * SECONDS_PER_UNIT[parts[2]])  # So 0.033s equals 33ms.


def read_target(value: object) -> float:
    seconds = duration_s(value)
    if seconds == 0:
        raise ValueError("a target must be above zero")
    return seconds


def read_size_bytes(value: object) -> int:
    typed = read_word(value)
    parts = re.fullmatch(rf"({DECIMAL})\s*([a-z]+)", typed.lower())
    if parts is None or parts[2] not in BYTES_PER_UNIT or not Decimal(parts[1]):
        raise ValueError(
            f"{typed} is no size; write a number above 0 and a unit, as in 500MB or 5GB"
        )
    return math.ceil(Decimal(parts[1]) * BYTES_PER_UNIT[parts[2]])


def read_count(value: object, *, least: int) -> int:
    typed = read_word(value)
    parts = re.fullmatch(r"\+?([0-9](?:_?[0-9]){0,14})(?:\.0+)?", typed)
    if parts is None or int(parts[1]) < least:
        raise ValueError(f"{typed} is not a whole number of {least} or more")
    return int(parts[1])


def read_number(value: object, *, bounds: Mapping[str, float], expected: str) -> float:
    """A finite number within `bounds`, whose keys are those of JSON Schema."""
    typed = read_word(value)
    with contextlib.suppress(ValueError):
        if _is_within(float(typed), bounds):
            return float(typed)
    raise ValueError(f"{typed} is not {expected}")


def read_share(value: object, *, bounds: Mapping[str, float], expected: str) -> float:
    percent = re.fullmatch(rf"({DECIMAL})\s*%", read_word(value))
    if percent is not None and _is_within(share := float(Decimal(percent[1]) / 100), bounds):
        return share
    return read_number(value, bounds=bounds, expected=f"a share {expected}, such as 0.05 or 5%")


def _is_within(number: float, bounds: Mapping[str, float]) -> bool:
    return math.isfinite(number) and all(BOUNDS[name](number, bounds[name]) for name in bounds)


def read_choice(value: object, *, meanings: Mapping[str, object]) -> object:
    typed = read_word(value)
    if fold(typed) not in meanings:
        raise ValueError(f"unknown value {typed}; {suggest(typed, meanings, plural='choices')}")
    return meanings[fold(typed)]


def read_or_keyword(
    value: object, *, keyword: str, meaning: object, read: Callable[[object], object]
) -> object:
    if fold(read_word(value)) == keyword:
        return meaning
    try:
        return read(value)
    except ValueError as error:
        raise ValueError(f"{error} (or write {keyword})") from None


def read_name(value: object) -> str:
    name = read_as_typed(value)
    if re.fullmatch(NAME, name):  # It goes into URLs, headers and metric labels.
        return name
    rule = f"a name is a lower-case word of up to {MAX_NAME_CHARACTERS} letters, digits, - and _"
    nearest = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")
    raise ValueError(f"{rule}; did you mean {nearest}?" if re.fullmatch(NAME, nearest) else rule)


def read_tenant_name(value: object) -> str:
    name = read_word(value)
    if len(name) > MAX_NAME_CHARACTERS or not name.isprintable():
        raise ValueError(f"a tenant's name is up to {MAX_NAME_CHARACTERS} printable characters")
    return name


def read_header_name(value: object) -> str:
    name = read_as_typed(value)
    if not re.fullmatch(HEADER_NAME, name):
        raise ValueError("not a header's name; write as in `x-app: voice`")
    return name


def read_origin(value: object) -> str:
    """An origin as a browser spells it: in lower case, with no path and no default port."""
    typed = read_lower_word(value)
    if typed == ANY_ORIGIN:
        return typed
    parts = re.fullmatch(ORIGIN, typed)
    if parts is None:
        raise ValueError(
            "is not an origin; write a scheme and a host in ASCII, with no path and no wildcard, "
            "as in https://app.example.com or http://localhost:3000"
        )
    scheme, host, port = parts.groups("")
    return f"{scheme}://{host}" + ("" if port == DEFAULT_PORTS.get(scheme) else port)


def _secret(value: object) -> str:
    """A secret as it was typed, or from the environment variable that `env:NAME` names."""
    if isinstance(value, dict) and list(value) == ["env"]:
        raise ValueError("write env:NAME with no space after the colon")
    typed = read_word(value)
    if not typed.lower().startswith("env:"):
        return typed
    name = typed.partition(":")[2].strip()
    secret = os.environ.get(name, "").strip()
    if not secret:
        raise ValueError(f"the environment variable {name} is not set, or is empty; export it")
    return secret


def read_redis_url(value: object) -> str:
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
    if (parts.password or "").lower().startswith("env:"):
        password = quote(_secret(parts.password), safe="")
        address = parts.netloc.rpartition("@")[2]
        parts = parts._replace(netloc=f"{parts.username}:{password}@{address}")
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
