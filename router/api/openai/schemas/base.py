"""How every body is checked.

Nulls and unknown fields are ignored. A known field that we cannot honour is refused.
"""

from typing import ClassVar, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from hotstage.router.request import ApiError

MAX_BODY_BYTES = 8 << 20
# Millions of tiny values would fit in a body, and hold the GIL for a second while they are built.
MAX_BODY_VALUES = 500_000
OBJECT_VALUES = 7  # A string, key, list or object costs about as much as this many numbers.
MAX_BODY_OBJECTS = MAX_BODY_VALUES // OBJECT_VALUES
MAX_DIGITS = 400  # The time to read a number grows with the square of its length.
DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


def values_in(body: bytes | bytearray) -> int:
    """An upper bound, which is quick to find."""
    return sum(map(body.count, b",[{"))


def decode_json(body: bytes | bytearray) -> object:
    """The parser refuses to nest more than 200 deep."""
    if values_in(body) > MAX_BODY_VALUES:
        message = f"The body has over {MAX_BODY_VALUES:,} commas and brackets. Send less at once."
        raise ApiError(message, status=413)
    if len(body) > MAX_BODY_OBJECTS:
        _check_structure(body)
    try:
        return pydantic_core.from_json(body, cache_strings=False)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.", code="invalid_json") from None


def _check_structure(body: bytes | bytearray) -> None:
    """Looks only at what is outside strings, so a prompt may quote any JSON."""
    unescaped = body.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    pieces = unescaped.split(b'"', 2 * MAX_BODY_OBJECTS + 2)
    outside = b" ".join(pieces[::2])
    objects = len(pieces) // 2 + outside.count(b"]") + outside.count(b"}")
    if outside.count(b",") + OBJECT_VALUES * objects > MAX_BODY_VALUES:
        message = "The body has too many strings, keys, lists and objects. Send less at once."
        raise ApiError(message, status=413)
    if b"0" * (MAX_DIGITS + 1) in outside.translate(DIGITS_AS_ZEROS):
        raise ApiError(f"A number has over {MAX_DIGITS} digits. Send it as a string.", status=413)


def invalid(field: str, cause: str) -> ApiError:
    """For a fault that shows only when several fields are read together."""
    return ApiError(f"{field}: {cause}.", param=field, code="invalid_value")


class Schema(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    # Fields that we cannot honour, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            raise ValueError("should be an object")
        return {name: _whole(value) for name, value in fields.items() if value is not None}

    @classmethod
    def parse(cls, fields: object) -> Self:
        if not isinstance(fields, dict):
            raise ApiError("The body must be a JSON object.")
        for name, neutral in cls.unsupported.items():
            if fields.get(name) not in (None, *neutral):
                message = f"{name}: not supported. Leave it out."
                raise ApiError(message, param=name, code="unsupported_parameter")
        try:
            return cls.model_validate(fields)
        except ValidationError as errors:
            raise _explain(errors) from None


def _whole(value: object) -> object:
    """JSON has one kind of number, and a data frame writes 64 as 64.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _explain(errors: ValidationError) -> ApiError:
    error = errors.errors(include_input=False)[0]
    path = (f"[{part}]" if isinstance(part, int) else f".{part:.64}" for part in error["loc"])
    cause = str(error.get("ctx", {}).get("error", error["msg"])).replace(" after validation", "")
    return invalid("".join(path).removeprefix("."), cause[:300])
