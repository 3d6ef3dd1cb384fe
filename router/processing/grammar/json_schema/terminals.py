"""Asks llguidance about a terminal: regexes joined by `|`, `&` and `~`, in its Lark syntax."""

import functools

from llguidance import LLMatcher, LLTokenizer

from hotstage.router.processing.grammar.json_schema.faults import Budget, UnenforceableError

STEPS_PER_QUESTION = 50
NO_TEXT_FITS = "NoExtension"  # The start of llguidance's error.


@functools.cache
def _bytes_as_tokens() -> LLTokenizer:
    return LLTokenizer("byte")


class Terminal:
    def __init__(self, expression: str, budget: Budget) -> None:
        budget.spend(STEPS_PER_QUESTION)
        budget.spend_on(expression)
        self._budget = budget
        self._matcher = LLMatcher(_bytes_as_tokens(), f"start: ONE\nONE: {expression}", log_level=0)
        self._matcher.compute_bitmask()
        self.is_empty = self._matcher.is_error()
        if self.is_empty and not self._matcher.get_error().startswith(NO_TEXT_FITS):
            raise UnenforceableError("a pattern is too complex")

    def matches(self, text: str) -> bool:
        self._budget.spend(len(text))
        if self.is_empty:
            return False
        tokens = [*text.encode(), _bytes_as_tokens().eos_token]
        return self._matcher.validate_tokens(tokens) == len(tokens)
