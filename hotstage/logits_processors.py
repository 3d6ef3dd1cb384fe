"""A request's logits processors: penalties, biases, a minimum length and a grammar.

All of it follows from the request's rules and its tokens so far. So any worker can rebuild it,
and a hand-off, a preemption or a retry changes no token.
"""

from array import array
from collections import Counter
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from hotstage.protos.worker_pb2 import LogitsRules

DISCOURAGEMENT = 30.0  # Subtracted from a discouraged token's logit. A bias can outweigh it.
# The work that llguidance may spend on compiling a grammar, and on one mask. Its defaults are too
# little for the largest tool lists and enums, since each character has several spellings.
GRAMMAR_FUEL = 3_000_000
MASK_FUEL = 600_000


@dataclass(frozen=True, slots=True, kw_only=True)
class Adjustment:
    """What to do to one row of logits, in this order. No list names an id twice."""

    repeated_ids: NDArray[np.int64]
    repetition_penalty: float  # It divides their positive logits, and multiplies the negative ones.
    added_ids: NDArray[np.int64]
    added: NDArray[np.float32]  # May be minus infinity.
    # Token i may be sampled if bit i % 32 of word i // 32 is set.
    allowed: NDArray[np.int32] | None


class Matcher(Protocol):
    """Follows an output through a grammar, and says which tokens may come next."""

    def consume(self, token_ids: list[int]) -> None: ...

    def allowed(self) -> NDArray[np.int32]: ...

    def discouraged(self, allowed: NDArray[np.int32]) -> list[int]:
        """The allowed tokens that only begin a longer spelling of what other tokens write."""

    def error(self) -> str:
        """Why the matcher can go no further, or an empty string while it can."""


class LogitsProcessors:
    """One sequence's processors. Once the matcher is set, only the engine's thread changes them."""

    def __init__(
        self, rules: LogitsRules, token_ids: list[int], prompt_tokens: int, stop_ids: list[int]
    ) -> None:
        """`token_ids` is the sequence's own list, which only ever grows."""
        self.grammar = rules.grammar
        self.matcher: Matcher | None = None  # It has consumed the output that the run came with.
        self.errors: dict[int, str] = {}  # By the position of the token that is not to be trusted.
        self._rules = rules
        self._counts_output = bool(rules.presence_penalty or rules.frequency_penalty)
        self._notes_repeats = rules.repetition_penalty not in (0, 1)
        self.follows_output = bool(self.grammar) or self._counts_output or self._notes_repeats
        self._token_ids = token_ids
        self._prompt_tokens = prompt_tokens
        self._stop_ids = stop_ids
        self._bias = dict(rules.logit_bias)
        self._matched = len(token_ids)
        self._counted = 0
        self._output_counts: Counter[int] = Counter()
        self._seen: set[int] = set()
        self._seen_in_order = array("q")

    @property
    def is_ready(self) -> bool:
        return self.matcher is not None or not self.grammar

    def adjustment(self, position: int, pending_id: int | None = None) -> Adjustment:
        """Returns the adjustment for the token at `position`, which never decreases between calls.

        `pending_id` is the token just before it, if that may not have reached the list yet.
        """
        if self._counts_output or self._notes_repeats:
            self._count(self._tokens(self._counted, position, pending_id))
        added, allowed = self._added(position), self._allowed(position, pending_id)
        if self.matcher and allowed is not None:
            for token_id in self.matcher.discouraged(allowed):
                added[token_id] = added.get(token_id, 0.0) - DISCOURAGEMENT
        return Adjustment(
            repeated_ids=np.array(self._seen_in_order, np.int64),
            repetition_penalty=self._rules.repetition_penalty or 1.0,
            added_ids=np.fromiter(added, np.int64, len(added)),
            added=np.fromiter(added.values(), np.float32, len(added)),
            allowed=allowed,
        )

    def _tokens(self, start: int, stop: int, pending_id: int | None) -> list[int]:
        if pending_id is None or start == stop:
            return self._token_ids[start:stop]
        return [*self._token_ids[start : stop - 1], pending_id]

    def _count(self, fresh: list[int]) -> None:
        if self._counts_output:
            self._output_counts.update(fresh[max(self._prompt_tokens - self._counted, 0) :])
        if self._notes_repeats:
            unseen = set(fresh) - self._seen
            self._seen |= unseen
            self._seen_in_order.extend(unseen)
        self._counted += len(fresh)

    def _added(self, position: int) -> dict[int, float]:
        rules, added = self._rules, self._bias.copy()
        presence, frequency = rules.presence_penalty, rules.frequency_penalty
        for token_id, count in self._output_counts.items():
            added[token_id] = added.get(token_id, 0.0) - presence - count * frequency
        if position - self._prompt_tokens < rules.min_tokens:
            added.update(dict.fromkeys(self._stop_ids, -np.inf))
        return added

    def _allowed(self, position: int, pending_id: int | None) -> NDArray[np.int32] | None:
        if self.matcher is None:
            return None
        self.matcher.consume(self._tokens(self._matched, position, pending_id))
        self._matched = position
        allowed = self.matcher.allowed()
        if error := self.matcher.error():
            self.errors[position] = error
            return None
        return allowed
