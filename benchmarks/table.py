"""Prints results."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table


def print_table(title: str, columns: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, width=100)
    console.print(f"\n{title}")
    console.print(table)
