"""The command line of `make gpu-check`. It imports little, so as to run on a bare GPU machine."""

import argparse
import asyncio
import os
from dataclasses import replace
from pathlib import Path

import torch

from hotstage.bench.gpu.scale import ON_GPU, REHEARSAL
from hotstage.bench.gpu.shapes import CONFIGS


def main() -> None:
    parser = argparse.ArgumentParser("gpu-check", description="Check and measure the GPU path.")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="for the results")
    parser.add_argument("--only", action="append", metavar="PHASE", help="may be repeated")
    parser.add_argument("--model", choices=CONFIGS, help="the shape to time")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, in small")
    flags = parser.parse_args()

    if flags.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.
        print("This is a rehearsal on the CPU. No figure says anything about a GPU.")
    elif torch.cuda.device_count() == 0:
        raise SystemExit(
            "No CUDA GPU was found. Check nvidia-smi and that torch is a CUDA build. "
            "To try the check itself on the CPU, give --rehearse."
        )
    from hotstage.bench.gpu.check import PHASES, run_check

    scale = REHEARSAL if flags.rehearse else ON_GPU
    scale, names = replace(scale, model=flags.model or scale.model), flags.only or list(PHASES)
    if set(names) - set(PHASES):
        parser.error(f"--only takes one of {', '.join(PHASES)}")
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    has_passed = asyncio.run(run_check(scale, names, flags.out))
    print(f"{'Passed' if has_passed else 'FAILED'}. The results are in {flags.out}.")
    raise SystemExit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
