"""A schema's grammar admits every valid instance, however it is written, and nothing else."""

import contextlib
import json
import random
import re
import uuid
from pathlib import Path

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from hotstage.router.processing.grammar.json_schema import faults
from hotstage.router.processing.grammar.json_schema.faults import Rigor, SchemaError
from hotstage.router.processing.grammar.json_schema.nodes import ENFORCED
from hotstage.router.processing.grammar.json_schema.terminals import Terminals
from hotstage.router.processing.grammar.json_schema.writer import write_schema
from hotstage.router.processing.grammar.lark import Rules

BYTES = LLTokenizer("byte")
SHORT_ESCAPES = {'"': r"\"", "\\": r"\\", "/": r"\/", "\n": r"\n", "\t": r"\t", "\b": r"\b"}


class Mask:
    def __init__(self, schema, rigor=Rigor.LOOSE):
        rules = Rules()
        grammar = rules.grammar(write_schema(schema, rigor, rules, Terminals()))
        self._matcher = LLMatcher(BYTES, grammar, log_level=0)
        assert not self._matcher.get_error()

    def passes(self, text):
        matcher = self._matcher.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    def wander(self, rng):
        """What a model might write that knows only the mask. None if it is cut short."""
        matcher, written = self._matcher.deep_copy(), bytearray()
        weights = [rng.choice([0.02, 1]) for _ in range(BYTES.vocab_size)]
        for favourite in b'"}],':
            weights[favourite] = rng.choice([3, 30])
        for _ in range(400):
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), "u1"), bitorder="little")
            assert not matcher.get_error(), written
            allowed = np.flatnonzero(bits).tolist()
            (token,) = rng.choices(allowed, [weights[token] for token in allowed])
            if token == BYTES.eos_token:
                return written.decode()
            matcher.consume_token(token)
            written.append(token)
        return None


def spell(value, rng, shuffles):
    """JSON with random escapes and spacing, and perhaps a random order of keys."""

    def character(one):
        units = one.encode("utf-16-be").hex()
        escape = "".join(rf"\u{code}" for code in re.findall("....", units))
        ways = [escape, escape.upper().replace(r"\U", r"\u"), SHORT_ESCAPES.get(one, escape)]
        return rng.choice(ways + [one] * 3 * (one >= " " and one not in '"\\'))

    def space():
        return rng.choice(["", "", " ", "  ", "\t", "\n    ", "\r\n"])

    if isinstance(value, str):
        return f'"{"".join(map(character, value))}"'
    if isinstance(value, list):
        return f"[{','.join(space() + spell(v, rng, shuffles) + space() for v in value)}]"
    if isinstance(value, dict):
        keys = rng.sample(list(value), len(value)) if shuffles else value
        pairs = ([spell(part, rng, shuffles) for part in (key, value[key])] for key in keys)
        return f"{{{','.join(f'{space()}{k}{space()}:{space()}{v}' for k, v in pairs)}{space()}}}"
    return json.dumps(value)


TEXTS = st.text('ab/"\\\n\x7fü😸', max_size=4)
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
INTEGERS = st.integers(-(2**63), 2**63 - 1)
SCALARS = st.none() | st.booleans() | INTEGERS | FLOATS | TEXTS
ANYTHING = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2)
)
PATTERNS = [r"^[A-Z]{2}-\d{1,3}$", "ü|^a+", r"^(ab|[^a-z\n])*\.$", r"^[\w./-]+$", "^[😀-🙏]?/$"]
FORMATS = {
    "date": st.dates().map(str),
    "uuid": st.uuids().map(str),
    "ipv4": st.ip_addresses(v=4).map(str),
    "ipv6": st.ip_addresses(v=6).map(str),
}

# Each of these draws a schema together with an instance of it.


@st.composite
def numbers(draw):
    kind = draw(st.sampled_from(["integer", "number"]))
    amounts = st.integers(-200, 200) | (INTEGERS if kind == "integer" else FLOATS)
    low, value, high = sorted(draw(st.lists(amounts, min_size=3, max_size=3)))
    bounds = {"minimum": low, "maximum": high}
    bounds |= {"exclusiveMinimum": low} if low < value else {}
    bounds |= {"exclusiveMaximum": high} if value < high else {}
    return {"type": kind} | {k: v for k, v in bounds.items() if draw(st.booleans())}, value


@st.composite
def leaves(draw):
    text, value, count = draw(TEXTS), draw(ANYTHING), draw(st.integers(-50, 50))
    pattern, name = draw(st.sampled_from(PATTERNS)), draw(st.sampled_from(list(FORMATS)))
    step = draw(st.sampled_from([3, 0.25, 1.5]))
    matching = draw(st.from_regex(re.compile(pattern, re.ASCII), fullmatch=True))
    cases = [
        ({}, value),
        ({"enum": [text, value, 7]}, value),
        ({"type": ["string", "null"], "minLength": len(text), "maxLength": len(text) + 1}, text),
        ({"type": "string", "pattern": pattern, "maxLength": len(matching) + 3}, matching),
        ({"type": "string", "format": name}, draw(FORMATS[name])),
        ({"type": "number", "multipleOf": step}, count * step),
    ]
    return draw(st.sampled_from(cases))


@st.composite
def containers(draw, inner):
    parts = draw(st.dictionaries(TEXTS, inner, min_size=1, max_size=4))
    schemas, values = zip(*parts.values(), strict=True)
    present = {key: value for key, (_, value) in parts.items() if draw(st.booleans())}
    record = {"type": "object", "properties": dict(zip(parts, schemas, strict=True))}
    record["required"] = [key for key in present if draw(st.booleans())]
    closed, open_ = ({"additionalProperties": other} for other in (False, schemas[0]))
    counts = {"minProperties": len(present), "maxProperties": len(present) + 1}
    by_pattern = {"patternProperties": {"^x-": schemas[0]}}
    cases = [
        (record | closed, present),
        (record | open_, present | {"other": values[0]}),
        (record | closed | counts, present),
        (record | closed | by_pattern, present | {"x-ü": values[0]}),
        ({"allOf": [record, {"required": list(present)}]}, present),
        ({"type": "array", "prefixItems": list(schemas), "minItems": 1}, list(values)),
        ({"type": "array", "items": schemas[0], "maxItems": 3}, [values[0]] * 2),
        ({"anyOf": list(schemas)}, values[-1]),
    ]
    return draw(st.sampled_from(cases))


CASES = st.recursive(numbers() | leaves(), containers, max_leaves=5)


@settings(max_examples=150)
@given(CASES, st.integers(0, 1000), st.sampled_from([Rigor.LOOSE, Rigor.STRICT]))
def test_every_valid_instance_passes_and_every_finished_answer_is_valid(case, seed, rigor):
    (schema, instance), rng = case, random.Random(seed)
    checker = jsonschema.FormatChecker(FORMATS)
    validator = jsonschema.Draft202012Validator(schema, format_checker=checker)
    validator.validate(instance)
    mask = Mask(schema, rigor)
    for _ in range(3):
        text = spell(instance, rng, shuffles=rigor is Rigor.LOOSE)
        assert json.loads(text) == instance
        assert mask.passes(text), text
        if answer := mask.wander(rng):
            validator.validate(json.loads(answer))


@given(numbers(), FLOATS | st.integers(-300, 300))
def test_a_number_passes_only_within_its_bounds(case, number):
    schema, _ = case
    if isinstance(number, int) or schema["type"] == "number":
        is_valid = jsonschema.Draft202012Validator(schema).is_valid(number)
        assert Mask(schema).passes(json.dumps(number)) == is_valid


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def test_only_a_strict_schema_fixes_the_order_and_no_key_comes_twice():
    schema = record(["path"], path=STRING, offset=INTEGER, limit=INTEGER)
    swapped = '{"path": "a.txt", "limit": 5, "offset": 10}'
    assert Mask(schema).passes(swapped)
    assert not Mask(schema, Rigor.STRICT).passes(swapped)
    for wrong in ('{"limit": 5}', '{"path": "", "path": ""}', r'{"path": "", "p\u0061th": 1}'):
        assert not Mask(schema).passes(wrong)


@pytest.mark.parametrize("required", [3, 64, 70])
def test_an_object_with_more_keys_than_the_state_has_bits_keeps_its_required_ones(required):
    names = [f"key{n}" for n in range(100)]
    mask = Mask(record(names[-required:], **dict.fromkeys(names, INTEGER)))
    assert mask.passes(json.dumps(dict.fromkeys(names, 1)))
    shuffled = names[::-1] if required <= 64 else [*names[-13:], *reversed(names[:-13])]
    assert mask.passes(json.dumps(dict.fromkeys(shuffled, 1)))
    assert not mask.passes(json.dumps(dict.fromkeys(names, 1)).replace(names[-1], names[-2]))
    for missing in (names[-required], names[-1]):
        assert not mask.passes(json.dumps({name: 1 for name in names if name != missing}))


@pytest.mark.parametrize(
    "schema",
    [{}, INTEGER, {"type": "number"}, {"minimum": 0}, {"maximum": 9e99}, {"multipleOf": 0.5}],
)
def test_a_number_has_a_bounded_length(schema):
    mask = Mask(schema)
    assert mask.passes("1" * 14)
    for endless in ("1" * 50, "0." + "0" * 50, "1e" + "0" * 50, "1e999"):
        assert not mask.passes(endless)


@pytest.mark.parametrize(
    "keyword",
    [
        {"pattern": "^(?!XXX)[A-Z]{3}$"},
        {"format": "currency"},
        {"not": {"const": "XXX"}},
        {"oneOf": [{"minLength": 1}, {"minLength": 2}]},
    ],
)
def test_only_the_keyword_that_cannot_be_enforced_is_dropped(keyword):
    schema = record(["code"], code=STRING | {"maxLength": 3} | keyword, unit={"enum": ["kg"]})
    mask = Mask(schema)
    assert mask.passes('{"code": "NOK", "unit": "kg"}')
    for wrong in ("{}", '{"code": 1}', '{"code": "NOKX"}', '{"code": "NOK", "unit": "lb"}'):
        assert not mask.passes(wrong)
    with pytest.raises(SchemaError):
        Mask(schema, Rigor.STRICT)


def test_pydantics_types_are_served_with_what_can_be_enforced():
    class Order(pydantic.BaseModel):
        tags: set[int]
        path: Path
        id: pydantic.UUID4
        raw: bytes
        parent: "Order | None" = None

    order = Order(tags={1}, path=Path("/a"), id=uuid.uuid4(), raw=b"x")
    text = order.model_copy(update={"parent": order}).model_dump_json()
    mask = Mask(Order.model_json_schema())
    assert mask.passes(text)
    assert not mask.passes(text.replace("[1]", '["1"]'))


def test_strict_keys_keep_the_order_in_which_a_schema_and_its_bases_list_them():
    middle = {"allOf": [record(a=INTEGER)]} | record(b=INTEGER)
    schema = {"$ref": "#/$defs/middle", "$defs": {"middle": middle}} | record(c=INTEGER)
    assert Mask(schema, Rigor.STRICT).passes('{"a": 1, "b": 2, "c": 3}')
    own_first = record(c=INTEGER) | {"allOf": [middle]}
    assert Mask(own_first, Rigor.STRICT).passes('{"c": 3, "a": 1, "b": 2}')


def test_an_id_that_is_only_a_fragment_does_not_move_the_base_of_references():
    items = {"$id": "#/properties/a", "items": {"$ref": "#/definitions/count"}}
    schema = record(a=items) | {"$id": "http://a.test/b", "definitions": {"count": INTEGER}}
    mask = Mask(schema, Rigor.STRICT)
    assert mask.passes('{"a": [1]}')
    assert not mask.passes('{"a": ["1"]}')


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"multipleOf": 0.01, "exclusiveMinimum": 0}, ["0.01", "19.9", "20"], ["0", "0.001"]),
        ({"multipleOf": 0.5, "exclusiveMaximum": 0}, ["-0.5", "-1.0"], ["0.0", "-0.2"]),
        (INTEGER | {"multipleOf": 1}, [str(2**62)], ["0.5"]),
        (INTEGER | {"multipleOf": 3600, "maximum": 10**9}, ["604800"], ["60"]),
        ({"multipleOf": 1e-8, "minimum": 0}, ["0.00000003", "2.5"], ["0.000000001"]),
        ({"const": 2.9600959602768544e16}, ["2.9600959602768544e+16"], ["2.9e+16"]),
    ],
)
def test_multiples_and_large_numbers(schema, good, bad):
    mask = Mask(schema, Rigor.STRICT)
    assert list(filter(mask.passes, good + bad)) == good


@pytest.mark.parametrize("step", [86400, 12.345, 99_999_989, 1e-9])
def test_a_multiple_that_is_too_costly_to_check_is_dropped_or_refused_up_front(step):
    schema = {"multipleOf": step, "minimum": 1, "maximum": 10**10}
    assert list(filter(Mask(schema).passes, ["0", "1066608000"])) == ["1066608000"]
    with pytest.raises(SchemaError, match="multipleOf"):
        Mask(schema, Rigor.STRICT)


@pytest.mark.parametrize(
    ("draft", "anchor"),
    [
        ("http://json-schema.org/draft-04/schema#", {"id": "#count"}),
        ("http://json-schema.org/draft-07/schema#", {"$id": "#count"}),
        ("https://json-schema.org/draft/2020-12/schema", {"$anchor": "count"}),
    ],
)
def test_an_anchor_is_found_as_its_draft_writes_it(draft, anchor):
    schema = record(a={"$ref": "#count"}) | {
        "$schema": draft,
        "definitions": {"n": INTEGER | anchor},
    }
    assert list(filter(Mask(schema, Rigor.STRICT).passes, ['{"a": 1}', '{"a": ""}'])) == [
        '{"a": 1}'
    ]


def test_patterns_that_use_up_their_budget_are_dropped_and_the_rest_holds(monkeypatch):
    monkeypatch.setattr(faults, "MAX_STEPS", 900)  # Less than a search through Unicode costs.
    mask = Mask(record(["a"], a=STRING | {"pattern": r"^\p{Lu}$"}))
    assert list(filter(mask.passes, ['{"a": "x"}', '{"a": 1}', "{}"])) == ['{"a": "x"}']


def test_a_one_of_whose_branches_are_told_apart_is_strict():
    pets = {kind: record(["kind"], kind={"const": kind}) for kind in ("cat", "dog")}
    schema = {"oneOf": [{"$ref": f"#/$defs/{kind}"} for kind in pets], "$defs": pets}
    assert Mask(schema, Rigor.STRICT).passes('{"kind": "dog"}')


@pytest.mark.parametrize(
    "mistake",
    [{"type": "str"}, {"required": True}, {"$ref": "https://example.com/a"}, {"pattern": "(a"}],
)
def test_a_malformed_keyword_is_forgiven_only_in_a_tool(mistake):
    schema = record(["a"], a=mistake)
    assert not Mask(schema, Rigor.FORGIVING).passes("{}")
    with pytest.raises(SchemaError):
        Mask(schema)


KEYWORDS = st.sampled_from([*sorted(ENFORCED), "$schema", "id", "$id", "$anchor", "$defs", "not"])
ODD_TEXTS = st.sampled_from(["#", "#a", "#/$defs", "http://[", "string", "date"])
ODD_VALUES = st.recursive(
    SCALARS | st.floats() | ODD_TEXTS | st.text("^$a-.*+?|()[]{},1\\dpu", max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=300)
@given(st.dictionaries(KEYWORDS, ODD_VALUES, max_size=4), st.sampled_from(Rigor))
def test_any_object_compiles_as_a_schema_or_is_refused_with_a_reason(schema, rigor):
    with contextlib.suppress(SchemaError):
        Mask(schema, rigor).wander(random.Random(0))  # This fails at an error or a dead end.


@pytest.mark.parametrize(
    "schema",
    [
        record(["next"], next={"$ref": "#"}),
        INTEGER | {"minimum": 1.2, "maximum": 1.8},
        STRING | {"pattern": "^abc$", "maxLength": 2},
        STRING | {"enum": [1]},
    ],
)
def test_a_schema_that_nothing_fits_is_refused(schema):
    with pytest.raises(SchemaError, match="no value fits"):
        Mask(schema)


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        ({"format": "date-time"}, "2024-02-29T23:59:01.5+01:00", "2023-02-29T23:59:01Z"),
        ({"format": "duration"}, "P1DT2H", "P1H"),
        ({"format": "email", "maxLength": 254}, "a.b+c@d-e.org", "a..b@d.org"),
        ({"format": "uri"}, "https://u@[::1]:80/a%20b?c=/#d", "/no scheme"),
        ({"pattern": r"^\p{Lu}\S*$"}, "Ærø", "ærø"),
        ({"pattern": r"(?i)^(?<word>ab)+?$|(^|/)z"}, "ABab", "az"),
        ({"pattern": r"^[.-\w]\u{e9}[^]$"}, "-é\n", "/é\n"),
        ({"pattern": r"^\[[^]]*\]$"}, "[ab]", "[a]]"),
        ({"pattern": r"^[]a]+[^][]$"}, "a]b", "a["),
        ({"pattern": r"^[[\]]+[a]$"}, "[]a", "aa"),
        ({"pattern": r"^[a-z&&[^e]][[a-c][x-z]]$"}, "ax", "ex"),
        ({"pattern": r"^(?i:ab(?-i)c)d$"}, "ABcd", "ABcD"),
        ({"pattern": "(?ux) ^ a{,2} # Or none.\n \\ b $"}, "aa b", "aaa b"),
        ({"pattern": r"^(^\d{2}$|^a$)$"}, "12", "12a"),
    ],
)
def test_formats_and_the_rarer_syntax_of_patterns(constraint, good, bad):
    mask = Mask(STRING | constraint, Rigor.STRICT)
    assert mask.passes(json.dumps(good))
    assert not mask.passes(json.dumps(bad))
