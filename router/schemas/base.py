"""How every body is checked.

Nulls and unknown fields are ignored. A known field that we cannot honour is refused.
"""

from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from hotstage.router.request import ApiError

MAX_BODY_BYTES = 8 << 20


class Schema(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    # Fields that we cannot honour, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            raise ValueError("should be an object")
        return {name: value for name, value in fields.items() if value is not None}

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
        except ValidationError as invalid:
            raise _explain(invalid) from None


def _explain(invalid: ValidationError) -> ApiError:
    error = invalid.errors(include_input=False)[0]
    path = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
    param = "".join(path).removeprefix(".")
    cause = str(error.get("ctx", {}).get("error", error["msg"])).replace(" after validation", "")
    return ApiError(f"{param}: {cause}.", param=param, code="invalid_value")
