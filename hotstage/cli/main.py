"""The commands and their flags. Each imports its work only when it runs, so --help is quick."""

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from hotstage.cli.bench import bench
from hotstage.cli.flags import Model
from hotstage.cli.plan import plan
from hotstage.cli.sweep import sweep
from hotstage.errors import SetupError

app = typer.Typer(
    help="Serve a language model, with prefill and decode in separate workers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(bench, name="bench")


@app.command()
def serve(
    model: Model = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="A policy file.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="HTTP; 0 picks one.")] = 8000,
    grpc_port: Annotated[int, typer.Option(min=0, max=65535, help="gRPC; 0 picks one.")] = 9000,
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A PEM certificate, for both ports.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its PEM key.")] = None,
    allow_anonymous: Annotated[
        bool,
        typer.Option("--allow-anonymous", help="Beyond loopback, serve callers with no API key."),
    ] = False,
    prefill: Annotated[int, typer.Option(min=0, help="Prefill workers.")] = 1,
    decode: Annotated[int, typer.Option(min=0, help="Decode workers.")] = 1,
    placement: Annotated[
        Literal["adaptive", "split", "colocated"],
        typer.Option(help="Hand a request's KV to a decode worker: when it pays, always or never."),
    ] = "adaptive",
    device: Annotated[
        Literal["auto", "cpu", "cuda"], typer.Option(help="auto takes the GPUs if there are any.")
    ] = "auto",
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16"],
        typer.Option(help="Of weights and KV. auto is bfloat16."),
    ] = "auto",
    state_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Where logs, files and batches are kept.",
            show_default="~/.local/state/hotstage",
        ),
    ] = None,
) -> None:
    """Start a cluster, and serve until Ctrl-C. Flags override the policy file.

    If HOTSTAGE_API_KEY is set, callers need that key, or one from the policy file.
    """
    from hotstage.cli.serve import serve_until_interrupted
    from hotstage.launch.options import Options
    from hotstage.policy.access import KEY_VARIABLE

    options = Options(
        model=model,
        config=config,
        host=host,
        port=port,
        grpc_port=grpc_port,
        tls_cert=tls_cert,
        tls_key=tls_key,
        allow_anonymous=allow_anonymous,
        api_key=os.environ.get(KEY_VARIABLE),
        prefill=prefill,
        decode=decode,
        placement=placement,
        device=device,
        dtype=dtype,
    )
    serve_until_interrupted(options, state_dir)


@app.command()
def chat(
    message: Annotated[
        str | None, typer.Argument(help="Ask this and exit. Without it, hold a conversation.")
    ] = None,
    url: Annotated[str, typer.Option(help="The server.")] = "http://127.0.0.1:8000",
) -> None:
    """Talk to a running cluster, and see how fast it answers. Sends HOTSTAGE_API_KEY, if set."""
    from hotstage.cli.chat import converse

    converse(url, message)


@app.command()
def check(file: Annotated[Path, typer.Argument(metavar="FILE", help="A policy file.")]) -> None:
    """Validate a policy file, and print each route and class as resolved."""
    from hotstage.cli.check import check_policy

    check_policy(file)


app.command()(sweep)
app.command()(plan)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        app()
    except SetupError as error:
        sys.exit(f"error: {error}")
