"""Shows a report's short form, and the progress towards it."""

import sys

from rich import box, table
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from hotstage.config.policy.document import printable
from hotstage.tools.report.document import Code, Section, Table

WIDTH_OF_A_PIPE = 120


def print_sections(sections: list[Section]) -> None:
    width = None if sys.stdout.isatty() else WIDTH_OF_A_PIPE
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    for section in sections:
        if section.is_detail:
            continue
        console.print(f"\n{printable(section.title)}", style="bold")
        for block in section.blocks:
            match block:
                case str():
                    console.print(printable(block), soft_wrap=True)
                case Code(text):
                    console.print(f"\n{text}\n", soft_wrap=True)
                case Table(columns, rows):
                    console.print(_grid(columns, rows))


def progress_bar() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True, markup=False, highlight=False),
        refresh_per_second=1,  # It shares a core with the load generator.
        transient=True,
    )


def _grid(columns: list[str], rows: list[list[str]]) -> table.Table:
    headers = [table.Column(name, justify="right", overflow="fold") for name in columns]
    grid = table.Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
    for row in rows:
        grid.add_row(*map(printable, row))
    return grid
