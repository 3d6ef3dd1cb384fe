"""Tells a request that kills workers from those that were merely there when one died.

Losing a worker proves nothing, since every request on it loses it too. One that has lost two
without getting far is put on trial: it runs in steps of its own, and the worker says so before
each. Only if a worker is lost in such a step is the request at fault.
"""

from dataclasses import dataclass

TRIAL_AFTER_LOSSES = 2
PROVING_TOKENS = 16  # A request that gets this many more is cleared.
MAX_LOSSES = 8  # It may kill workers outside their steps, where no trial would show it.
MAX_DROPS = 3  # By workers that lived: for a broken transfer, or for want of room.


@dataclass(slots=True)
class Quarantine:
    _losses: int = 0
    _drops: int = 0
    _tokens: int = 0  # Since the last setback.

    @property
    def trial_tokens(self) -> int:
        return PROVING_TOKENS if self._losses >= TRIAL_AFTER_LOSSES else 0

    def note_token(self) -> None:
        self._tokens += 1
        self._drops = 0
        if self._tokens == PROVING_TOKENS:
            self._losses = 0

    def is_fatal_loss(self, *, was_on_trial: bool) -> bool:
        self._losses += 1
        self._tokens = 0
        return was_on_trial or self._losses == MAX_LOSSES

    def is_fatal_drop(self) -> bool:
        self._drops += 1
        return self._drops == MAX_DROPS
