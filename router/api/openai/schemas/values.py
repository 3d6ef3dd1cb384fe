"""Kinds of value that several bodies take."""

from collections.abc import Iterator
from typing import Annotated, Literal

import orjson
from pydantic import AfterValidator, BeforeValidator, Field

from hotstage.router import Json

MAX_OBJECT_BYTES = 64 << 10
MAX_REFERENCE_DEPTH = 1500
TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")


def _join_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        match part:
            case {"type": kind, "text": str(text)} if kind in TEXT_PARTS:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case _:
                raise ValueError('each part must be text, as in {"type": "text", "text": "..."}')
    return "\n".join(texts)


def _small_enough(value: Json) -> Json:
    try:
        size = len(orjson.dumps(value))
    except orjson.JSONEncodeError:
        raise ValueError("has an integer of more than 64 bits") from None
    if size > MAX_OBJECT_BYTES:
        raise ValueError(f"is over {MAX_OBJECT_BYTES >> 10} KiB. Make it smaller")
    return value


def _shallow_enough(schema: Json) -> Json:
    """llguidance follows references by recursion, and a long chain would overflow its stack."""
    if sum(_reference_depths(schema, depth=1)) > MAX_REFERENCE_DEPTH:
        raise ValueError(
            f"the depths at which it has a $ref add up to over {MAX_REFERENCE_DEPTH}. Use fewer"
        )
    return schema


def _reference_depths(node: object, depth: int) -> Iterator[int]:
    if isinstance(node, dict):
        if "$ref" in node:
            yield depth
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _reference_depths(child, depth + 1)


TokenCount = Annotated[int, Field(ge=1)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Content = Annotated[str, BeforeValidator(_join_parts, json_schema_input_type=str | list[Json])]
SmallObject = Annotated[Json, AfterValidator(_small_enough)]
JsonSchema = Annotated[SmallObject, AfterValidator(_shallow_enough)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
