"""Prints the policy file's JSON Schema: `python -m hotstage.config.policy.schema`."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from hotstage.config.policy.sections import PolicyFile


class _ForEditors(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """A section's defaults only mark what was left out, so they are not shown."""
        return self.generate_inner(schema["schema"])

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        """pydantic's own would let a misspelt name through, with anything under it."""
        json_schema = {
            "type": "object",
            "propertyNames": self.generate_inner(schema["keys_schema"]),
            "additionalProperties": self.generate_inner(schema["values_schema"]),
        }
        self.update_with_validations(json_schema, schema, self.ValidationsMapping.object)
        return json_schema


def policy_schema() -> dict[str, Any]:
    schema = PolicyFile.model_json_schema(schema_generator=_ForEditors)
    return {"$schema": _ForEditors.schema_dialect, **schema, "title": "Hotstage policy"}


if __name__ == "__main__":
    print(json.dumps(policy_schema(), indent=2))
