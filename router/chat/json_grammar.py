"""JSON schemas as rules of a grammar, checked before any worker sees them."""

import functools

import orjson
from llguidance import LLMatcher

from hotstage.router.chat.conversation import Tool
from hotstage.router.request import ApiError, Json

KEPT_VERDICTS = 512
# Enough to indent, but a model cannot lose itself in it.
WHITESPACE = r" |\n[ \t]{0,32}"
STRICT: Json = {"whitespace_pattern": WHITESPACE}
LENIENT = STRICT | {"lenient": True, "coerce_one_of": True}


def answer_rule(schema: Json, field: str) -> str:
    rule = _rule(schema, STRICT)
    if fault := _fault_in(rule):
        raise _refusal(field, "the schema", fault)
    return rule


def arguments_rule(tool: Tool) -> str:
    """A tool that is not strict is held to as much of its schema as can be enforced."""
    rule = _rule(tool.parameters | {"type": "object"}, STRICT if tool.strict else LENIENT)
    fault = _fault_in(rule)
    if fault and tool.strict:
        raise _refusal("tools", f"the parameters of {tool.name}", fault)
    return _rule({"type": "object"}, STRICT) if fault else rule


def _rule(schema: Json, options: Json) -> str:
    return "%json " + orjson.dumps(schema | {"x-guidance": options}).decode()


@functools.lru_cache(KEPT_VERDICTS)
def _fault_in(rule: str) -> str:
    report = LLMatcher.validate_grammar(f"start: {rule}")  # This releases the GIL.
    cause = report.partition("\n   1 | ")[0].rpartition("failed to compile JSON schema: ")[2]
    # The library advises options of its own, and draws under a regex that it cannot read.
    return cause.partition(". Enable ")[0].rpartition("\nerror: ")[2]


def _refusal(field: str, what: str, fault: str) -> ApiError:
    message = f"{field}: {what} cannot be enforced ({fault:.300}). Change or drop that part."
    return ApiError(message, param=field, code="invalid_schema")
