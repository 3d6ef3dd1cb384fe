r"""Finds the tokens that would begin a needless escape in JSON, such as \u0061 for "a".

A grammar allows any escape. But a model that is barred from the key or the value that it wants
then often prefers a backslash to the letter that it must write. The answer is valid, but takes
six times the tokens, and the model cannot read it back. So these tokens are made unlikely, where
every escape that they could begin stands for a character that needs none. No value is lost by it.
"""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# The starts of escapes. Those of the first list stand for printable ASCII characters.
NEEDLESS = [rf"\u00{digit}" for digit in "234567"]
USEFUL = [
    *(f"\\{letter}" for letter in 'n"\\trbf'),
    *(rf"\u00{digit}" for digit in "0189abcdef"),
    *(rf"\u{zero}{digit}" for zero in ("0", "") for digit in "123456789abcdef"),
]
BEGINNINGS = ("\\", r"\u")

Probes = list[list[int]]


class Escapes:
    """The tokens of a vocabulary that end in the start of an escape."""

    def __init__(self, vocabulary: "LLTokenizer", rows: int) -> None:
        def rests(starts: list[str], beginning: str) -> Probes:
            fitting = (start for start in starts if start.startswith(beginning))
            return [vocabulary.tokenize_str(start.removeprefix(beginning)) for start in fitting]

        probes = {one: (rests(NEEDLESS, one), rests(USEFUL, one)) for one in BEGINNINGS}
        self._probes = {
            token_id: probes[beginning]
            for token_id in range(rows)
            for beginning in BEGINNINGS
            if vocabulary.decode_bytes([token_id]).endswith(beginning.encode())
        }
        self._token_ids = np.array(list(self._probes), np.int64)
        self._line_break = vocabulary.tokenize_str(r"\n")

    def needless(self, matcher: "LLMatcher", allowed: NDArray[np.int32]) -> list[int]:
        def fits(token_ids: list[int]) -> bool:
            return matcher.validate_tokens(token_ids) == len(token_ids)

        is_allowed = (allowed[self._token_ids // 32] >> (self._token_ids % 32)) & 1
        candidates: list[int] = self._token_ids[is_allowed == 1].tolist()
        if not candidates or fits(self._line_break):  # This settles it in free text.
            return []

        def is_needless(token_id: int) -> bool:
            needless, useful = self._probes[token_id]
            if any(fits([token_id, *rest]) for rest in useful):
                return False
            return any(fits([token_id, *rest]) for rest in needless)

        return list(filter(is_needless, candidates))
