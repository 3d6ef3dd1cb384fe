"""Runs the phases. Each has processes of its own and a deadline, so one cannot sink the rest."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from hotstage.bench.gpu import correctness, serving, shortcuts, speed
from hotstage.bench.gpu.findings import Check, Figures
from hotstage.bench.gpu.processes import in_child
from hotstage.bench.gpu.scale import Scale

BUDGET_S = 460.0


class Phase(NamedTuple):
    run: Callable[[Scale], Figures]
    limit_s: float
    gpus: int = 1


PHASES = {
    "kernels": Phase(correctness.check_kernels, 90),
    "model": Phase(correctness.check_model, 120),
    "engine": Phase(speed.time_engine, 180),
    "serving": Phase(serving.serve_on_the_best_transport, 150),
    "shortcuts": Phase(shortcuts.check_shortcuts, 120),
    "tcp": Phase(serving.serve_over_tcp, 75),
    "ranks": Phase(speed.time_ranks, 90, gpus=speed.RANKS),
}


async def run_check(scale: Scale, names: list[str], out: Path) -> bool:
    """Whether all that ran was right. `out` is written anew after each phase."""
    ends_at = time.monotonic() + BUDGET_S
    gpu = await in_child(_gpu_name) if scale.device == "cuda" else None
    report: dict[str, Any] = {
        "gpu": gpu,
        "torch": torch.__version__,
        "triton": triton.__version__,
        "scale": asdict(scale),
        "phases": {},
    }
    for name in names:
        phase = PHASES[name]
        print(f"== {name}", flush=True)
        if scale.device == "cuda" and torch.cuda.device_count() < phase.gpus:
            print(f"Skipped: it needs {phase.gpus} GPUs.")
            continue
        limit_s = min(phase.limit_s, ends_at - time.monotonic())
        report["phases"][name] = await _run_phase(phase, scale, limit_s)
        out.write_text(json.dumps(report, indent=1), encoding="utf-8")
    return all(result["passed"] for result in report["phases"].values())


async def _run_phase(phase: Phase, scale: Scale, limit_s: float) -> dict[str, Any]:
    began_at, figures, error = time.monotonic(), [], None
    try:
        async with asyncio.timeout(limit_s), contextlib.aclosing(phase.run(scale)) as found:
            async for figure in found:
                print(figure, flush=True)
                figures.append(figure)
    except TimeoutError:
        error = f"It did not end within {limit_s:.0f} s. Run it alone, with --only."
    except Exception as failure:
        error = repr(failure)
    if error:
        print(f"FAILED: {error}", flush=True)
    return {
        "passed": not error and all(f.holds for f in figures if isinstance(f, Check)),
        "error": error,
        "seconds": time.monotonic() - began_at,
        "figures": [asdict(figure) | {"holds": figure.holds} for figure in figures],
    }


def _gpu_name() -> str:
    return torch.cuda.get_device_name()
