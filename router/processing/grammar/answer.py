"""Writes the grammar that holds an answer to its layout, in llguidance's Lark syntax."""

import itertools
import json
import re
from collections.abc import Callable, Sequence

from llguidance import LLMatcher, LLParserLimits

from hotstage.logits_processors import GRAMMAR_FUEL
from hotstage.router.errors import ApiError
from hotstage.router.processing.chat.conversation import Tool
from hotstage.router.processing.chat.layout import Layout, Thinking
from hotstage.router.processing.chat.tool_formats import (
    END_THINK,
    GAP,
    TAGS,
    THINK,
    Markup,
    as_regex,
    escape,
)
from hotstage.router.processing.grammar.json_schema.faults import Rigor, SchemaError
from hotstage.router.processing.grammar.json_schema.terminals import Terminals
from hotstage.router.processing.grammar.json_schema.writer import write_schema
from hotstage.router.processing.grammar.lark import Rules
from hotstage.router.processing.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"
LEAST_STEPS_PER_TOOL = 3000  # Enough for an ordinary tool, whatever those before it have cost.
# The lexemes of a call's head. The last key and its colon are one.
HEAD_LEXEME = re.compile(r'"[^"]*"(?: : $)?|\\\{ | : | , ')


class GrammarWriter:
    """Writes one grammar. Each private method returns an expression, and adds its rules."""

    def __init__(self, layout: Layout, tokenizer: Tokenizer) -> None:
        self._layout = layout
        self._tokenizer = tokenizer
        self._rules = Rules()
        self._terminals = Terminals()

    def write(self, schema_field: str, stop_ids: Sequence[int]) -> str:
        """Returns a grammar that llguidance has checked, so that a worker can compile it."""
        # A model like Llama 2 begins with a space. The workers know only the EOS ids of the
        # model's config, so the grammar names every id that ends this request.
        space = '" "?' if self._tokenizer.adds_space else ""
        ending = " | ".join(f"<[{token_id}]>" for token_id in stop_ids)
        parts = [space, self._thinking(), f"({self._answer(schema_field)})"]
        grammar = self._rules.grammar(" ".join([*parts, f"({ending})?" if ending else ""]))
        del self._terminals  # Their matchers can take as much memory as the check below.
        limits = LLParserLimits(initial_lexer_fuel=GRAMMAR_FUEL)
        if report := LLMatcher.validate_grammar(grammar, limits=limits):  # This releases the GIL.
            field = "tools" if self._layout.schema is None else schema_field
            raise _refusal(field, "the schema", report.partition("\n")[0])
        return grammar

    def _thinking(self) -> str:
        if self._layout.thinking is Thinking.NEVER:
            return ""
        thought = self._text_until(END_THINK) + r" /\n{1,2}/?"
        if self._layout.thinking is Thinking.BEGUN:
            return thought
        return f"({self._markup((THINK,))} {thought})?"

    def _answer(self, schema_field: str) -> str:
        layout, call_format = self._layout, self._layout.call_format
        in_json = None
        if layout.schema is not None:
            rigor = Rigor.STRICT if layout.schema.strict else Rigor.LOOSE
            try:
                in_json = write_schema(layout.schema.json, rigor, self._rules, self._terminals)
            except SchemaError as error:
                raise _refusal(schema_field, "the schema", str(error)) from None
            if not layout.tools.allowed:
                return in_json

        tag = self._markup((call_format.marker or call_format.hidden_tag,))
        if in_json and not (call_format.marker or layout.tools.is_required):
            return f"{in_json} | ({tag} /{GAP}/?)? {self._calls(self._as_lexemes)}"
        calls = self._calls(self._markup)
        opened_calls = f"{tag} {calls}" if call_format.marker else f"{tag}? {calls}"
        if layout.tools.is_required:
            return opened_calls
        if in_json:
            return f"{in_json} | {opened_calls}"
        if layout.calls_follow_text:
            return f"{ANY_TEXT} | {self._text_until(call_format.marker)} {calls}"
        head = call_format.first_head("|".join(escape(tool.name) for tool in layout.tools.allowed))
        no_call = self._rules.terminal(f"{ANY_TEXT} & ~(/{GAP}{head}/ {ANY_TEXT})")
        return f"{no_call} | {opened_calls}"

    def _calls(self, write_head: Callable[[Markup], str]) -> str:
        """The expression for everything that follows the first call's marker."""
        tools, call_format = self._layout.tools, self._layout.call_format
        arguments = {tool.name: self._arguments(tool) for tool in tools.allowed}

        def any_call(before_name: Markup) -> str:
            heads = ((*before_name, escape(name), *call_format.after_name) for name in arguments)
            calls = zip(map(write_head, heads), arguments.values(), strict=True)
            return self._rules.named(" | ".join(map(" ".join, calls)))

        calls = any_call(call_format.before_name)
        if tools.allows_several and call_format.between is not None:
            calls += f" {any_call(call_format.between)}*"
        return f"{calls} {self._markup(call_format.closing)}"

    def _arguments(self, tool: Tool) -> str:
        rigor = Rigor.STRICT if tool.strict else Rigor.FORGIVING
        self._terminals.budget.top_up(LEAST_STEPS_PER_TOOL)
        try:
            schema = tool.parameters | {"type": "object"}
            return write_schema(schema, rigor, self._rules, self._terminals)
        except SchemaError as error:
            if tool.strict:
                raise _refusal("tools", f"the parameters of {tool.name}", str(error)) from None
        # No single keyword can be dropped: the schema contradicts itself, or is too complex.
        return write_schema({"type": "object"}, rigor, self._rules, Terminals())

    def _text_until(self, tag: str) -> str:
        """Any text up to the tag. A spelled-out tag counts too, as the parser sees only text."""
        spelled = self._rules.named(f"{ANY_TEXT} {json.dumps(tag)}", attribute="[lazy]")
        if self._tokenizer.added_id(tag) is None:
            return spelled
        return f"({spelled} | {ANY_TEXT} {self._markup((tag,))})"

    def _markup(self, markup: Markup) -> str:
        """The markup, with each tag as its own token if it has one. No text matches that token."""

        def token_of(part: str) -> int | None:
            return self._tokenizer.added_id(part) if part in TAGS else None

        symbols = []
        for token_id, parts in itertools.groupby(markup, key=token_of):
            if token_id is None:
                symbols.append(self._rules.terminal(f"/{as_regex(parts)}/"))
            else:
                symbols.append(f"<[{token_id}]>")
        return " ".join(symbols)

    def _as_lexemes(self, head: Markup) -> str:
        """The head of a call that has no marker, cut where JSON is cut, so that either may follow.

        The lexer takes the longest lexeme and never goes back. The head's last lexeme is longer
        than JSON's, so an answer that has written the whole head is a call and nothing else.
        """
        with_names = HEAD_LEXEME.sub(
            lambda lexeme: f" {self._markup((lexeme[0],))} ", "".join(head).lstrip()
        )
        return with_names.replace("(?:", "(")


def _refusal(field: str, what: str, fault: str) -> ApiError:
    message = f"{field}: {what} cannot be enforced ({fault:.300}). Change or drop that part."
    return ApiError(message, param=field, code="invalid_schema")
