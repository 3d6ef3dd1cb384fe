"""What a report says, apart from where it is shown."""

from dataclasses import dataclass
from typing import Self

NOTHING = "-"


@dataclass(frozen=True, slots=True)
class Table:
    columns: list[str]
    rows: list[list[str]]

    @classmethod
    def of(cls, rows: list[dict[str, str]]) -> Self:
        """A table of these rows, without the columns that have nothing in them."""
        columns = [name for name in rows[0] if any(row[name] != NOTHING for row in rows)]
        return cls(columns, [[row[name] for name in columns] for row in rows])


@dataclass(frozen=True, slots=True)
class Code:
    text: str


@dataclass(frozen=True, slots=True)
class Plot:
    svg: str


Block = str | Table | Code | Plot  # Plain text is a paragraph.


@dataclass(frozen=True, slots=True)
class Section:
    title: str
    blocks: list[Block]
    is_detail: bool = False  # The terminal leaves it out, as it does every plot.


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    return f"{number(seconds * 1000)} ms" if seconds < 1 else f"{number(seconds)} s"


def number(value: float | None) -> str:
    """A number to three figures. One of 100 or more is written whole, with no exponent."""
    if value is None:
        return NOTHING
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def share(value: float | None) -> str:
    return NOTHING if value is None else f"{value:.1%}".replace(".0%", "%")
