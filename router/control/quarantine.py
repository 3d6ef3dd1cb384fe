"""Tells a request that kills workers from those that were merely there when one died.

Losing a worker proves nothing, since every request on it loses it too. A request that has lost
two without getting far is quarantined: it runs in steps of its own, and the worker says so before
each. Only if a worker is lost in such a step is the request at fault.
"""

from dataclasses import dataclass

QUARANTINE_AFTER_LOSSES = 2
CLEARING_TOKENS = 16  # A request that gets this many tokens after a loss is cleared.
MAX_LOSSES = 8  # A request may kill workers between steps, where quarantine would not show it.
MAX_DROPS = 3  # By workers that lived on: for a broken transfer, or for want of room.


@dataclass(slots=True)
class Quarantine:
    """One request's recent failures. Each `is_fatal` method also counts the failure."""

    _losses: int = 0
    _drops: int = 0
    _tokens: int = 0  # Since the last loss.

    @property
    def isolated_tokens(self) -> int:
        """How many tokens the next attempt must compute in steps of its own."""
        return CLEARING_TOKENS if self._losses >= QUARANTINE_AFTER_LOSSES else 0

    def note_token(self) -> None:
        self._tokens += 1
        self._drops = 0
        if self._tokens == CLEARING_TOKENS:
            self._losses = 0

    def is_fatal_loss(self, *, ran_alone: bool) -> bool:
        self._losses += 1
        self._tokens = 0
        return ran_alone or self._losses == MAX_LOSSES

    def is_fatal_drop(self) -> bool:
        self._drops += 1
        return self._drops == MAX_DROPS
