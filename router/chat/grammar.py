"""Writes the grammar that holds an answer to its layout, in llguidance's Lark syntax."""

import json
import re
from collections.abc import Sequence

from hotstage.router.chat.formats import END_THINK, TAGS, THINK
from hotstage.router.chat.json_grammar import answer_rule, arguments_rule
from hotstage.router.chat.layout import Layout, Thinking
from hotstage.router.text import Text

ANY_TEXT = "/(?s:.*)/"
ANY_TAG = re.compile(f"({'|'.join(map(re.escape, TAGS))})")


class GrammarWriter:
    """For one grammar. Each method returns an expression, and adds the rules that it refers to."""

    def __init__(self, layout: Layout, text: Text) -> None:
        self._layout = layout
        self._text = text
        self._rules: list[str] = []

    def write(self, schema_field: str, stop_ids: Sequence[int]) -> str:
        # A SentencePiece model begins with a space. And the workers know only the EOS ids
        # of the model's configuration, so all those that end this request are named.
        space = "" if self._text.is_byte_level else '" "?'
        ending = " | ".join(f"<[{token_id}]>" for token_id in stop_ids)
        parts = [space, self._thinking(), f"({self._answer(schema_field)})"]
        start = " ".join([*parts, f"({ending})?" if ending else ""])
        return "\n".join([f"start: {start}", *self._rules])

    def _thinking(self) -> str:
        if self._layout.thinking is Thinking.NEVER:
            return ""
        thought = self._text_until(END_THINK) + r" /\n{1,2}/?"
        if self._layout.thinking is Thinking.BEGUN:
            return thought
        return f"({self._literal(THINK)} {thought})?"

    def _answer(self, schema_field: str) -> str:
        layout, call_format = self._layout, self._layout.call_format
        in_json = None
        if layout.schema is not None:
            in_json = self._named(answer_rule(layout.schema, schema_field))
            if not layout.tools.allowed:
                return in_json

        calls = self._calls()
        tag = self._literal(call_format.marker or call_format.hidden_tag)
        opened_calls = f"{tag} {calls}" if call_format.marker else f"{tag}? {calls}"
        if layout.tools.is_required:
            return opened_calls
        if in_json:
            return f"{in_json} | {tag} {calls}"  # Only the tag tells Llama's call from JSON.
        if layout.calls_follow_text:
            return f"{ANY_TEXT} | {self._text_until(call_format.marker)} {calls}"
        return f"{self._text_that_is_no_call()} | {opened_calls}"

    def _calls(self) -> str:
        """All that follows the marker."""
        tools, call_format = self._layout.tools, self._layout.call_format
        arguments = {tool.name: self._named(arguments_rule(tool)) for tool in tools.allowed}

        def any_call(before_name: str) -> str:
            heads = (before_name + name + call_format.after_name for name in arguments)
            calls = zip(map(self._literal, heads), arguments.values(), strict=True)
            return self._named(" | ".join(map(" ".join, calls)))

        calls = any_call(call_format.before_name)
        if tools.allows_several and call_format.between is not None:
            calls += f" {any_call(call_format.between)}*"
        return f"{calls} {self._literal(call_format.closing)}"

    def _text_until(self, tag: str) -> str:
        if self._text.added_id(tag) is not None:
            return f"{ANY_TEXT} {self._literal(tag)}"
        return self._named(f"{ANY_TEXT} {json.dumps(tag)}", attribute="[lazy]")

    def _text_that_is_no_call(self) -> str:
        call_format = self._layout.call_format
        heads = " | ".join(
            json.dumps(call_format.opening + tool.name + call_format.after_name)
            for tool in self._layout.tools.allowed
        )
        self._rules.append(f"NO_CALL: {ANY_TEXT} & ~(({heads}) {ANY_TEXT})")
        return "NO_CALL"

    def _literal(self, literal: str) -> str:
        """With each tag as its token, if it has one. No text can match such a token."""
        symbols, spelled = [], ""
        for part in ANY_TAG.split(literal):
            token_id = self._text.added_id(part) if part in TAGS else None
            if token_id is None:
                spelled += part
            else:
                symbols += [spelled and json.dumps(spelled), f"<[{token_id}]>"]
                spelled = ""
        return " ".join(filter(None, [*symbols, spelled and json.dumps(spelled)]))

    def _named(self, expression: str, attribute: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {expression}")
        return name
