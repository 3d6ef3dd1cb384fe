"""How a caller's fields are checked, whichever API they came through.

Nulls and unknown fields are ignored. A known field that we cannot honour is refused.
"""

from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from hotstage.router.errors import ApiError, invalid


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
        for name in sorted(cls.unsupported.keys() & fields.keys()):
            if fields[name] not in (None, *cls.unsupported[name]):
                message = f"{name}: not supported. Leave it out."
                raise ApiError(message, param=name, code="unsupported_parameter")
        try:
            return cls.model_validate(fields)
        except ValidationError as errors:
            raise _explain(errors) from None


def _whole(value: object) -> object:
    """Turns 64.0 into 64, since JSON has one kind of number and data frames write the first."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _explain(errors: ValidationError) -> ApiError:
    error = errors.errors(include_input=False)[0]
    path = (f"[{part}]" if isinstance(part, int) else f".{part:.64}" for part in error["loc"])
    cause = str(error.get("ctx", {}).get("error", error["msg"])).replace(" after validation", "")
    return invalid("".join(path).removeprefix("."), cause[:300])
