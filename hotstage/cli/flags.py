"""Flags that several commands take."""

from typing import Annotated

import typer

Model = Annotated[
    str | None,
    typer.Option(metavar="ID_OR_DIR", help="A hub id or a folder.", show_default="SmolLM2-135M"),
]
