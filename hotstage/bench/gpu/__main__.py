"""The command line of `make gpu-check`."""

import asyncio
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer

from hotstage.bench.gpu.scale import ON_GPU, REHEARSAL
from hotstage.bench.gpu.shapes import CONFIGS


def main(
    out: Annotated[Path, typer.Option(help="For the results.")] = Path("gpu-check.json"),
    only: Annotated[list[str] | None, typer.Option(help="A phase; may be repeated.")] = None,
    model: Annotated[str | None, typer.Option(help="The shape to time: 1b or 8b.")] = None,
    rehearse: Annotated[bool, typer.Option("--rehearse", help="On the CPU, in small.")] = False,
) -> None:
    """Check the GPU path, and then measure it."""
    if rehearse:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.
        print("This is a rehearsal on the CPU. No figure says anything about a GPU.")
    elif torch.cuda.device_count() == 0:
        raise SystemExit(
            "No CUDA GPU was found. Check nvidia-smi and that torch is a CUDA build. "
            "To try the check itself on the CPU, give --rehearse."
        )
    from hotstage.bench.gpu.check import PHASES, run_check

    scale = REHEARSAL if rehearse else ON_GPU
    scale, names = replace(scale, model=model or scale.model), only or list(PHASES)
    if scale.model not in CONFIGS:
        raise typer.BadParameter(f"Give one of {', '.join(CONFIGS)}.", param_hint="--model")
    if set(names) - set(PHASES):
        raise typer.BadParameter(f"Give one of {', '.join(PHASES)}.", param_hint="--only")
    out.parent.mkdir(parents=True, exist_ok=True)
    has_passed = asyncio.run(run_check(scale, names, out))
    print(f"{'Passed' if has_passed else 'FAILED'}. The results are in {out}.")
    raise typer.Exit(0 if has_passed else 1)


if __name__ == "__main__":
    typer.run(main)
