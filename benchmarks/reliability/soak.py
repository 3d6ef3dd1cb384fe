"""`python -m benchmarks soak`: a small KV pool under overload and cancels, watched for leaks."""

import asyncio
import contextlib
import random
from collections import Counter
from dataclasses import replace

import psutil

from benchmarks.clusters import cpu_cluster
from benchmarks.table import print_table
from hotstage.config.policy.types import BATCH, INTERACTIVE
from hotstage.errors import SetupError
from hotstage.launch.options import Options
from hotstage.progress import announce
from hotstage.tools.gpu_check.witness import Witness, calls_for_ever
from hotstage.tools.load.generator import PAUSE_AFTER_ERROR_S, Run

KV_TOKENS = 1024
POLICY = {
    "classes": {INTERACTIVE: {"max_requests": 10}, BATCH: {"max_requests": 6}},
    "workers": {"kv_tokens": KV_TOKENS, "prefix_cache": "none"},
}
CALLERS = [INTERACTIVE] * 12 + [BATCH] * 8
CANCELLED_SHARE = 0.3
PERIODS = 5
SETTLING_LIMIT_S = 30.0


def report(model: str | None, minutes: float) -> None:
    with cpu_cluster(Options(model=model), POLICY) as cluster:
        asyncio.run(_soak(cluster.url, minutes * 60))


async def _soak(url: str, seconds: float) -> None:
    endings: Counter[str] = Counter()
    async with Witness(url) as witness:
        await witness.hear_calm_answers()
        status = await witness.whole_status()
        processes = {"router": status["routers"][0]["pid"]}
        processes |= {worker["role"]: worker["pid"] for worker in status["workers"]}
        rows = []
        for period in range(1, PERIODS + 1):
            announce(f"Period {period} of {PERIODS}")
            await _press(witness, seconds / PERIODS, endings, seed=period)
            await _until_nothing_is_held(witness)
            minutes = f"{period * seconds / PERIODS / 60:.0f}"
            rows.append([minutes, *map(_footprint, processes.values())])
        preemptions = sum(w["preemptions"] for w in (await witness.whole_status())["workers"])

    print_table("Memory and open files, with no block held", ["minutes", *processes], rows)
    turnovers = endings.pop("tokens") / (KV_TOKENS * len(status["workers"]))
    print(", ".join(f"{count} {ending}" for ending, count in endings.most_common()))
    print(f"The KV pools were filled {turnovers:.0f} times over, with {preemptions} preemptions.")
    print(f"{witness.differing} of {witness.compared} tokens differed from the calm run's.")
    if witness.differing or endings["failed"]:
        raise SetupError("An answer was wrong, or a request failed.")


async def _press(witness: Witness, seconds: float, endings: Counter[str], seed: int) -> None:
    rng = random.Random(seed)

    async def keep_calling(route: str) -> None:
        typical_s = 1.0
        for call in calls_for_ever(route, rng.getrandbits(32)):
            run = Run(witness)
            timeout_s = rng.uniform(0, typical_s) if rng.random() < CANCELLED_SHARE else None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await run.ask(replace(call, at_s=0))
            (reply,) = run.replies
            endings[reply.ending] += 1
            if reply.token_times:
                endings["tokens"] += reply.prompt_tokens + reply.output_tokens
            if reply.ending == "finished":
                typical_s = reply.completion_s
            elif not reply.is_served:
                await asyncio.sleep(PAUSE_AFTER_ERROR_S)

    async with asyncio.TaskGroup() as group:
        callers = [group.create_task(keep_calling(route)) for route in CALLERS]
        await asyncio.sleep(seconds)
        for caller in callers:
            caller.cancel()


async def _until_nothing_is_held(witness: Witness) -> None:
    for _ in range(round(SETTLING_LIMIT_S)):
        await asyncio.sleep(1)
        if not any(w["kv_blocks_used"] for w in (await witness.whole_status())["workers"]):
            return
    raise SetupError("Blocks are still held, though every caller has gone.")


def _footprint(pid: int) -> str:
    process = psutil.Process(pid)
    return f"{process.memory_info().rss / 1e6:.0f} MB, {process.num_fds()}"
