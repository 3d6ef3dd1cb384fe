"""The process of one phase. It writes the phase's result to a file after each figure."""

import asyncio
import contextlib
import math
import os
import pickle
import pkgutil
import signal
import sys
import threading
import time
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from hotstage.tools.gpu_check.findings import Check, Figure, SkippedError
from hotstage.tools.gpu_check.phases import Phase
from hotstage.tools.gpu_check.results import PhaseResult, write_whole
from hotstage.tools.gpu_check.scale import Scale

EXIT_LIMIT_S = 5.0  # For killed processes to give their GPU memory back.


class PhaseJob(NamedTuple):
    phase: Phase
    scale: Scale
    file: Path


def unfinished(phase: Phase) -> PhaseResult:
    return PhaseResult(
        phase.name, "cut short", "The command was stopped before this phase had ended."
    )


def kill_session(leader_pid: int) -> None:
    """Kills all that the leader started, even what has lost its parent or left its group."""
    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            if process.pid != leader_pid and os.getsid(process.pid) == leader_pid:
                process.kill()
                members.append(process)
    psutil.wait_procs(members, timeout=EXIT_LIMIT_S)


async def _run(job: PhaseJob) -> None:
    began_at, result, wrong = time.monotonic(), unfinished(job.phase), []
    try:
        function = pkgutil.resolve_name(job.phase.function)
        async with contextlib.aclosing(function(job.scale)) as figures:
            async for figure in figures:
                print(figure)
                if isinstance(figure, Check) and not figure.holds:
                    wrong.append(str(figure))
                result.figures.append(_described(figure))
                result.seconds = time.monotonic() - began_at
                write_whole(job.file, asdict(result))
    except SkippedError as reason:
        result.state, result.reason = "skipped", str(reason)
    except Exception as error:
        traceback.print_exc()
        wrong.append(f"{type(error).__name__}: {error}")
    else:
        result.state, result.reason = "passed", ""
    if wrong:
        result.state, result.reason = "failed", "; ".join(wrong)
    write_whole(job.file, asdict(result))


def _described(figure: Figure) -> dict[str, Any]:
    value = figure.value if math.isfinite(figure.value) else None  # JSON has no NaN.
    is_check = isinstance(figure, Check)
    return asdict(figure) | {"value": value, "is_check": is_check, "holds": figure.holds}


def _end_with_the_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    kill_session(os.getpid())
    os._exit(1)


def main() -> None:
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    # asyncio cancels the phase on SIGINT, which lets the phase stop its server in good order.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(_run(pickle.loads(bytes.fromhex(sys.argv[1]))))


if __name__ == "__main__":
    main()
