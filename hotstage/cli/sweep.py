"""The flags of `hotstage sweep`."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from hotstage.cli.flags import Config, ScaleLengths, Trace, from_flags, positive, switch
from hotstage.errors import SetupError

CONCURRENCY = "1,4,8,16,32,64"
MAX_LOAD = 4096
REGRESSION = 3  # The exit status. An error is 1, and a bad flag 2.


def sweep(
    url: Annotated[
        list[str],
        typer.Option(help="An OpenAI-compatible server, or grpc://HOST:PORT. Repeat to compare."),
    ] = ["http://127.0.0.1:8000"],  # noqa: B006
    config: Config = None,
    route: Annotated[str, typer.Option(help="Whose targets apply.")] = "interactive",
    model: Annotated[str | None, typer.Option(show_default="the server's first")] = None,
    concurrency: Annotated[
        str | None, typer.Option(metavar="N,N,...", help="Callers.", show_default=CONCURRENCY)
    ] = None,
    rates: Annotated[
        str | None, typer.Option(metavar="R,R,...", help="Or requests a second, in an open loop.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(min=1, max=86_400, help="At each load.", show_default="40")
    ] = None,
    quick: Annotated[bool, switch("--quick", "End within two minutes.")] = False,
    mix: Annotated[
        Literal["chat", "documents", "heavy-tailed"] | None,
        typer.Option(help="A built-in load.", show_default="chat"),
    ] = None,
    prompts: Annotated[Path | None, typer.Option(metavar="FILE", help="Prompts, as JSONL.")] = None,
    trace: Trace = None,
    scale_lengths: ScaleLengths = 1.0,
    backlog: Annotated[
        int, typer.Option(min=0, max=MAX_LOAD, help="Callers who keep batch work waiting.")
    ] = 0,
    backlog_fields: Annotated[
        str, typer.Option(metavar="JSON", help="What marks a request as batch work.")
    ] = '{"service_tier": "flex"}',
    price: Annotated[
        float | None, typer.Option(callback=positive, help="Of the whole server, for an hour.")
    ] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="DIR_OR_FILE", help="An earlier sweep. A regression exits with 3."),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the report.")] = Path("sweep"),
) -> None:
    """Raise the load on a server, and find the knee and the load that meets the targets."""
    import asyncio

    from hotstage.tools.sweep.options import SweepOptions
    from hotstage.tools.sweep.run import Sweep

    if rates and concurrency:
        raise SetupError("Give only one of --concurrency and --rates.")
    options = from_flags(
        SweepOptions,
        locals(),
        urls=url,
        axis="rate" if rates else "concurrency",
        loads=_loads(rates, float) if rates else _loads(concurrency or CONCURRENCY, int),
        seconds=positive(seconds),
        route=route.lower(),
        backlog_fields=_fields(backlog_fields),
    )
    if asyncio.run(Sweep(options).run()):
        raise typer.Exit(REGRESSION)


def _loads(typed: str, kind: type[float]) -> list[float]:
    try:
        loads = sorted({kind(word) for word in typed.replace(",", " ").split()})
    except ValueError:
        loads = []
    if not loads or not all(0 < load <= MAX_LOAD for load in loads):
        example = CONCURRENCY if kind is int else "0.5,1,2"
        raise SetupError(f"{typed!r} is no list of loads up to {MAX_LOAD}. Write it as {example}.")
    return loads


def _fields(typed: str) -> dict[str, Any]:
    try:
        return {**json.loads(typed)}
    except (TypeError, ValueError):
        raise SetupError('--backlog-fields must be a JSON object: {"priority": 10}, say.') from None
