"""Guesses at a sequence's next tokens, and how likely they are to be right."""

from collections.abc import Iterator
from itertools import cycle, islice

MAX_DEPTH = 8

SHORTEST_MATCH, LONGEST_SEARCH = 2, 8
# That the next guess is right, after a match of 2 or 3 tokens, 4 to 7, 8 to 15, and more.
LOOKUP_CHANCES = (0.35, 0.6, 0.8, 0.9)
DRAFT_MODEL_CHANCE = 0.7
USUAL_WEIGHT, MEMORY = 3, 12  # In guesses.
FORGETTING_STEPS = 400


class AcceptanceRate:
    """Of a right guess: it starts from what is usual, and follows this sequence's guesses."""

    def __init__(self, usual: float) -> None:
        self.value = self._usual = usual
        self._weight = USUAL_WEIGHT

    def note(self, was_right: bool) -> None:
        self._weight = min(self._weight + 1, MEMORY)
        self.value += (was_right - self.value) / self._weight

    def forget_a_little(self) -> None:
        """Or a run of bad luck would put an end to guessing, and so to learning better."""
        self.value += (self._usual - self.value) / FORGETTING_STEPS


class NgramProposer:
    """Guesses that the sequence goes on as it did after its last tokens the time before.

    It learns from every token, whether or not a guess was tried, so bad guesses cost nothing.
    """

    def __init__(self, token_ids: list[int]) -> None:
        """`token_ids` is the sequence's own list."""
        self._token_ids = token_ids
        self._text = ""  # A character for each token, since strings are quick to search.
        self._match = 0  # How many of the last tokens also stand just before
        self._at = 0  # this place.
        self._chances = [AcceptanceRate(usual) for usual in LOOKUP_CHANCES]

    def guesses(self) -> Iterator[tuple[int, float]]:
        """Each with the chance that it is right, if those before it were."""
        self._catch_up()
        if self._match:
            # If what followed reaches the end, the text is going round in a loop.
            followed = cycle(self._token_ids[self._at : self._at + MAX_DEPTH + 1])
            for depth, token_id in enumerate(islice(followed, MAX_DEPTH + 1)):
                yield token_id, self._chance(self._match + depth).value

    def _catch_up(self) -> None:
        if not self._text:
            self._text = "".join(map(chr, self._token_ids))
            self._search()
        for token_id in self._token_ids[len(self._text) :]:
            self._text += chr(token_id)
            was_right = self._match > 0 and self._token_ids[self._at] == token_id
            if self._match:
                self._chance(self._match).note(was_right)
            if was_right:
                self._at, self._match = self._at + 1, self._match + 1
            else:
                self._search()

    def _search(self) -> None:
        self._match = 0
        for length in range(SHORTEST_MATCH, LONGEST_SEARCH + 1):
            start = self._text.rfind(self._text[-length:], 0, -1)
            if start < 0:
                return
            self._at, self._match = start + length, length

    def _chance(self, match: int) -> AcceptanceRate:
        return self._chances[min(match.bit_length() - 2, len(self._chances) - 1)]


class DraftModel:
    """How far the draft model has got with a sequence. Its KV lies in the same block numbers."""

    def __init__(self) -> None:
        self.computed = 0
        self.chance = AcceptanceRate(DRAFT_MODEL_CHANCE)
