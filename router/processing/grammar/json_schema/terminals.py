"""Compiles terminals with llguidance, to learn whether they match anything, or a given text.

A terminal is an expression in Lark's syntax that joins regexes with `|`, `&` and `~`.
"""

import functools

from llguidance import LLMatcher, LLTokenizer

from hotstage.router.processing.grammar.json_schema import patterns
from hotstage.router.processing.grammar.json_schema.faults import (
    Budget,
    SchemaError,
    UnenforceableError,
)

STEPS_PER_COMPILE = 200
STEPS_PER_FAILURE = 5000  # llguidance gives up only once it has used all of its fuel.
NO_TEXT_FITS = "NoExtension"  # The start of llguidance's error.


@functools.cache
def _bytes_as_tokens() -> LLTokenizer:
    return LLTokenizer("byte")


class Terminals:
    """Compiles each terminal of one request once, since a list of tools repeats many of them."""

    def __init__(self) -> None:
        self.budget = Budget(SchemaError)
        # Patterns have a budget of their own, so that costly ones are dropped and not the schema.
        self._pattern_budget = Budget(UnenforceableError)
        self._by_pattern: dict[str, str] = {}
        self._character_sets: dict[str, str] = {}
        self._matchers: dict[str, LLMatcher] = {}

    def of_pattern(self, pattern: str) -> str:
        """The terminal for a schema's `pattern`. It raises if llguidance cannot compile that."""
        if pattern not in self._by_pattern:
            terminal = patterns.translate(pattern, self._pattern_budget, self._character_sets)
            self._matcher(terminal, self._pattern_budget)
            self._by_pattern[pattern] = terminal
        return self._by_pattern[pattern]

    def is_empty(self, terminal: str) -> bool:
        return self._matcher(terminal, self.budget).is_error()

    def matches(self, terminal: str, text: str) -> bool:
        self.budget.spend(len(text))
        if self.is_empty(terminal):
            return False
        tokens = [*text.encode(), _bytes_as_tokens().eos_token]
        return self._matchers[terminal].validate_tokens(tokens) == len(tokens)

    def _matcher(self, terminal: str, budget: Budget) -> LLMatcher:
        if terminal not in self._matchers:
            budget.spend(STEPS_PER_COMPILE)
            grammar = f"start: ONE\nONE: {budget.spend_on(terminal)}"
            matcher = LLMatcher(_bytes_as_tokens(), grammar, log_level=0)
            matcher.compute_bitmask()
            if matcher.is_error() and not matcher.get_error().startswith(NO_TEXT_FITS):
                budget.spend(STEPS_PER_FAILURE)
                raise UnenforceableError("a pattern is too complex")
            self._matchers[terminal] = matcher
        return self._matchers[terminal]
