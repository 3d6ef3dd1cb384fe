"""`make chaos`: kills, freezes and drains the workers of a cluster that is under load."""

import asyncio
import contextlib
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import psutil

from benchmarks.clusters import cpu_cluster
from benchmarks.table import print_table
from hotstage.cli.drain import drain_worker
from hotstage.config.policy.types import BATCH, INTERACTIVE
from hotstage.errors import SetupError
from hotstage.launch.options import Options
from hotstage.progress import announce
from hotstage.tools.gpu_check.witness import Witness, calls_for_ever
from hotstage.tools.load.calls import Reply
from hotstage.tools.load.generator import Run

WORKERS = 2
CALLERS = [INTERACTIVE] * 4 + [BATCH] * 2
MAX_GAP_S = 1.0
POLICY = {
    "classes": {
        INTERACTIVE: {
            "slo": {"ttft": "8s", "tpot": "400ms", "max_gap": f"{MAX_GAP_S}s"},
            "on_overload": "queue",
        }
    },
    "workers": {"prefix_cache": "none"},  # Or a repeated prompt would cost nothing to recompute.
}
FREEZE_S = 4.0
RECOVERY_LIMIT_S = 180.0
CRASHES_FOR_EACH_DRAIN = 5


@dataclass(slots=True)
class Fault:
    kind: str
    at_s: float
    requests: int = 0  # How many had to go on elsewhere.
    recompute_s: float = 0.0
    worst_gap_s: float = 0.0

    @property
    def allowed_gap_s(self) -> float:
        after_kill_s = 1 + 1.5 * self.recompute_s
        return {"kill": after_kill_s, "freeze": after_kill_s + 3}.get(self.kind, MAX_GAP_S)


@dataclass(frozen=True, slots=True)
class Findings:
    faults: list[Fault]
    replies: list[Reply]
    compared: int
    differing: int

    @property
    def failures(self) -> list[str]:
        return [reply.error for reply in self.replies if not reply.is_served]


def report(model: str | None, crashes: int, seed: int) -> None:
    with cpu_cluster(Options(model=model), POLICY) as cluster:
        findings = asyncio.run(run_chaos(cluster.url, list(kinds_of_fault(crashes, seed)), seed))
    columns = ["fault", "times", "requests moved", "worst gap", "most of its bound", "over it"]
    print_table("Gaps in interactive streams", columns, _rows(findings.faults))
    print(f"{len(findings.failures)} of {len(findings.replies)} requests failed.")
    print(f"{findings.differing} of {findings.compared} tokens differed from the calm run's.")
    if findings.failures or findings.differing:
        raise SetupError(f"A fault was not invisible. {' '.join(findings.failures[:1])}")


def kinds_of_fault(crashes: int, seed: int) -> Iterator[str]:
    rng, gentle = random.Random(seed), itertools.cycle(["drain", "SIGTERM"])
    for count in range(1, crashes + 1):
        yield rng.choice(["kill", "freeze"])
        if count % CRASHES_FOR_EACH_DRAIN == 0:
            yield next(gentle)


async def run_chaos(url: str, kinds: list[str], seed: int) -> Findings:
    async with Witness(url) as witness:
        announce("Hearing the calm answers")
        await witness.hear_calm_answers()
        run, rng, faults = Run(witness), random.Random(seed), []
        callers = asyncio.gather(
            *(run.send_in_turn(calls_for_ever(r, seed + n)) for n, r in enumerate(CALLERS))
        )
        for number, kind in enumerate(kinds, start=1):
            await asyncio.sleep(rng.uniform(1, 3))
            announce(f"Fault {number} of {len(kinds)}: {kind}")
            faults.append(fault := await _strike(witness, Fault(kind, run.now_s), rng))
            # Until then a gap may still be this fault's.
            await asyncio.sleep(fault.at_s + fault.allowed_gap_s - run.now_s)
        callers.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await callers
    _note_gaps(faults, run.replies)
    return Findings(faults, run.replies, witness.compared, witness.differing)


async def _strike(witness: Witness, fault: Fault, rng: random.Random) -> Fault:
    """Does the fault to a worker that has work, and returns when the cluster is whole again."""
    before = await witness.whole_status()
    victim = rng.choice([w for w in before["workers"] if w["running"]] or before["workers"])
    process = psutil.Process(victim["pid"])
    match fault.kind:
        case "kill":
            process.kill()
        case "SIGTERM":
            process.terminate()
        case "freeze":
            process.suspend()
            await asyncio.sleep(FREEZE_S)
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
        case "drain":
            await asyncio.to_thread(drain_worker, witness.url, victim["id"], undo=False)
            await asyncio.to_thread(drain_worker, witness.url, victim["id"], undo=True)
    ends = fault.kind in ("kill", "SIGTERM")
    after = await _until_whole(witness, without=victim["id"] if ends else "")
    fault.requests = sum(after["restarts"].values()) - sum(before["restarts"].values())
    if after["workers_lost"] > before["workers_lost"]:
        fault.recompute_s = after["latest_losses"][-1]["recompute_s"]
    return fault


async def _until_whole(witness: Witness, without: str) -> dict[str, Any]:
    async with asyncio.timeout(RECOVERY_LIMIT_S):
        while True:
            status = await witness.whole_status()
            if sum(worker["id"] != without for worker in status["workers"]) == WORKERS:
                return status
            await asyncio.sleep(0.25)


def _note_gaps(faults: list[Fault], replies: list[Reply]) -> None:
    """Records the worst gap of each fault. A gap belongs to the last fault before its end."""
    for reply in replies:
        if reply.call.route == INTERACTIVE:
            for earlier, later in itertools.pairwise(reply.token_times):
                if fault := next((f for f in reversed(faults) if f.at_s < later), None):
                    fault.worst_gap_s = max(fault.worst_gap_s, later - earlier)


def _rows(faults: list[Fault]) -> Iterator[list[str]]:
    for kind in sorted({fault.kind for fault in faults}, key=str.lower):
        alike = [fault for fault in faults if fault.kind == kind]
        shares = [fault.worst_gap_s / fault.allowed_gap_s for fault in alike]
        yield [
            kind,
            str(len(alike)),
            str(sum(fault.requests for fault in alike)),
            f"{max(fault.worst_gap_s for fault in alike):.2f} s",
            f"{max(shares):.0%}",
            str(sum(share > 1 for share in shares)),
        ]
