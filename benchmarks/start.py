"""`python -m benchmarks start`: the time from the command to a cluster that serves."""

import signal
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import psutil

from benchmarks.table import print_table
from hotstage.errors import SetupError
from hotstage.progress import announce

ROUNDS = 3
COMMANDS = {
    "an empty Serve application": ["benchmarks.actor"],
    "hotstage serve": ["hotstage", "serve", "--port", "0", "--grpc-port", "0", "--state-dir"],
}


class Start(NamedTuple):
    seconds: float
    resident_bytes: int  # Counts a shared library once for each process that uses it.
    proportional_bytes: int


def report() -> None:
    announce("Filling the caches")
    _start(COMMANDS["hotstage serve"])
    starts: dict[str, list[Start]] = {name: [] for name in COMMANDS}
    for number in range(1, ROUNDS + 1):
        announce(f"Round {number} of {ROUNDS}")
        for name, command in COMMANDS.items():
            starts[name].append(_start(command))
    rows = []
    for name, results in starts.items():
        seconds, resident, proportional = map(statistics.median, zip(*results, strict=True))
        rows.append([name, f"{seconds:.1f}", f"{resident / 1e9:.2f}", f"{proportional / 1e9:.2f}"])
    title = f"Medians of {ROUNDS} starts. Memory is of all processes, with KV pools still empty."
    print_table(title, ["", "seconds", "resident GB", "proportional GB"], rows)


def _start(arguments: list[str]) -> Start:
    with tempfile.TemporaryDirectory() as state_dir:
        started_at = time.perf_counter()
        command = [sys.executable, "-m", *arguments, state_dir]
        with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
            try:
                if not any(line.startswith(b"Serving") for line in server.stdout):
                    raise SetupError("The cluster did not start. Run `hotstage serve` to see why.")
                seconds = time.perf_counter() - started_at
                memory = [p.memory_full_info() for p in (server, *server.children(recursive=True))]
            finally:
                server.send_signal(signal.SIGINT)
    # Only Linux reports proportional sizes.
    proportional = sum(getattr(part, "pss", part.uss) for part in memory)
    return Start(seconds, sum(part.rss for part in memory), proportional)
