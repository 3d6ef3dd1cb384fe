"""Flags that several commands take."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer


def positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter(f"{value:g} is not a number above 0.")
    return value


def switch(flag: str, meaning: str) -> Any:
    """A flag that takes no value. Typer's own help would suggest that it takes one."""
    return typer.Option(flag, metavar="", help=meaning)


Model = Annotated[
    str | None,
    typer.Option(metavar="ID_OR_DIR", help="A hub id or a folder.", show_default="SmolLM2-135M"),
]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A policy file, which states the targets.")
]
Trace = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Azure's CSV, Mooncake's JSONL or Hotstage's request log."),
]
ScaleLengths = Annotated[
    float, typer.Option(max=100, callback=positive, help="Multiply prompt and answer lengths.")
]
