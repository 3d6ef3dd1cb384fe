"""What a phase of the check reports."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Figure:
    """A measurement. A missed target is shown, but does not fail the check."""

    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def holds(self) -> bool:
        is_enough = self.at_least is None or self.value >= self.at_least
        return is_enough and (self.at_most is None or self.value <= self.at_most)

    @property
    def verdict(self) -> str:
        return "" if self.holds else "MISSED"

    def __str__(self) -> str:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        wanted = "".join(f" ({side} {to:g})" for side, to in bounds.items() if to is not None)
        return f"{self.name}: {self.value:.4g}{wanted} {self.verdict}".rstrip()


class Check(Figure):
    """A figure whose bounds must hold, or else results are wrong and the phase fails."""

    @property
    def verdict(self) -> str:
        return "" if self.holds else "FAILED"


class SkippedError(Exception):
    """The machine lacks what a phase needs, which the message names."""


Figures = AsyncGenerator[Figure, None]
