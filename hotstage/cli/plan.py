"""The flags of `hotstage plan`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from hotstage.cli.flags import Config, ScaleLengths, Trace, from_flags, positive
from hotstage.errors import SetupError

MAX_WORKERS = 10_000
MAX_BACKLOG = 1_000_000


def plan(
    trace: Trace = None,
    profile: Annotated[
        str | None,
        typer.Option(
            metavar="NAME_OR_FILE",
            help="h100-llama2-70b, a100-llama2-70b, a file, or a running cluster's URL.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="ID_OR_DIR",
            help="Estimate for this model. --profile is then a100, h100, h200 or a data sheet.",
        ),
    ] = None,
    config: Config = None,
    route: Annotated[str, typer.Option(help="For requests that name none.")] = "interactive",
    rate: Annotated[
        float | None,
        typer.Option(max=1e6, callback=positive, help="Requests a second, to scale the trace to."),
    ] = None,
    duration: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Of a request. With --rate alone, gives Little's Law."),
    ] = None,
    scale_lengths: ScaleLengths = 1.0,
    busiest: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="Take this much of the trace.", show_default="10m in a search"
        ),
    ] = None,
    backlog: Annotated[
        int, typer.Option(min=0, max=MAX_BACKLOG, help="Batch requests to finish meanwhile.")
    ] = 0,
    price: Annotated[
        float | None, typer.Option(callback=positive, help="Of one GPU, for an hour.")
    ] = None,
    placement: Annotated[
        Literal["adaptive", "split", "colocated"] | None, typer.Option(help="Try only this one.")
    ] = None,
    prefill: Annotated[
        int | None, typer.Option(min=0, max=MAX_WORKERS, help="Replay this fleet; do not search.")
    ] = None,
    decode: Annotated[int | None, typer.Option(min=0, max=MAX_WORKERS, help="Likewise.")] = None,
    max_prefill: Annotated[
        int | None, typer.Option(min=1, max=MAX_WORKERS, help="Autoscale from --prefill to this.")
    ] = None,
    max_decode: Annotated[
        int | None, typer.Option(min=1, max=MAX_WORKERS, help="Likewise.")
    ] = None,
    tensor_parallel: Annotated[
        str, typer.Option(metavar="N[,N]", help="Try only this degree; or prefill's and decode's.")
    ] = "",
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the report.")] = Path("plan"),
) -> None:
    """Simulate a trace, and find the fewest GPUs that meet the targets."""
    if rate and duration and not (trace or profile):
        from hotstage.tools.plan.littles_law import quick_answer

        print(quick_answer(rate, _seconds("--duration", duration)))
        return
    if duration or not (trace and profile):
        raise SetupError("Give --trace and --profile; or, for Little's Law, --rate and --duration.")
    for role, least, most in (("prefill", prefill, max_prefill), ("decode", decode, max_decode)):
        if most and not (least and least <= most):
            raise SetupError(f"With --max-{role} {most}, give a --{role} from 1 to {most}.")

    from hotstage.tools.plan.options import PlanOptions
    from hotstage.tools.plan.run import run_plan

    options = from_flags(
        PlanOptions,
        locals(),
        route=route.lower(),
        busiest_s=_seconds("--busiest", busiest) if busiest else None,
        tensor_parallel=_degrees(tensor_parallel),
    )
    run_plan(options)


def _seconds(flag: str, typed: str) -> float:
    """Reads a duration as a policy file would, except that a bare number is in seconds."""
    from hotstage.config.policy.quantities import duration_s

    try:
        seconds = duration_s(f"{typed}s" if typed[-1].isdecimal() else typed)
    except ValueError as error:
        raise SetupError(f"{flag}: {error}.") from None
    if seconds == 0:
        raise SetupError(f"{flag} must be above zero.")
    return seconds


def _degrees(typed: str) -> tuple[int, ...]:
    words = typed.replace(",", " ").split()
    if len(words) > 2 or not all(word.isdecimal() for word in words):
        raise SetupError(f"--tensor-parallel is {typed!r}. Write it as 4, or as 2,4.")
    return tuple(map(int, words))
