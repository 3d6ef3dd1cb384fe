"""Checks replies against OpenAI's own description of its API."""

import functools

import yaml
from jsonschema import Draft202012Validator

from tests.support.needs import data_file


def check(schema_name, reply):
    schema = {"$ref": f"#/components/schemas/{schema_name}", "components": {"schemas": _schemas()}}
    Draft202012Validator(schema).validate(reply)


@functools.cache
def _schemas():
    spec = yaml.load(data_file("schemas/openai_openapi.yaml").read_bytes(), yaml.CSafeLoader)
    return _with_nulls(spec["components"]["schemas"])


def _with_nulls(node):
    """The spec claims OpenAPI 3.1, but still says `nullable`, which JSON Schema ignores."""
    if isinstance(node, list):
        return [_with_nulls(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _with_nulls(value) for key, value in node.items()}
    return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node
