"""Flags that several commands take."""

import inspect
import math
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

Flags = TypeVar("Flags")


def from_flags(kind: type[Flags], flags: dict[str, Any], **converted: Any) -> Flags:
    """A command's options. Each field is the flag of the same name, unless it is `converted`."""
    names = inspect.signature(kind).parameters.keys() - converted.keys()
    return kind(**{name: flags[name] for name in names}, **converted)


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
