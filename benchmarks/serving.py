"""`python -m benchmarks serving`: a real split cluster around an engine that only sleeps."""

import asyncio
import statistics
import time

import aiohttp
import psutil

from benchmarks.clusters import cpu_cluster
from benchmarks.scripted import STEP_S, load_noop_engine
from benchmarks.table import print_table
from hotstage.client import stream_events
from hotstage.launch.options import Options
from hotstage.progress import announce

STREAMS = 64
ANSWER_TOKENS = (64, 256, 1024)  # Shorter answers share a request's fixed cost among fewer tokens.
FIRST_TOKEN_SAMPLES = 100
IDLE_S, LOADED_S = 10.0, 20.0
CHAT = {"messages": [{"role": "user", "content": "Tell me about the history of the telescope."}]}


def report() -> None:
    with cpu_cluster(Options(placement="split"), {}, load_noop_engine) as cluster:
        rows = asyncio.run(_measure(f"{cluster.url}/v1/chat/completions"))
    title = f"A no-op engine with {STEP_S * 1000:.0f} ms steps, and {STREAMS} streams"
    print_table(title, ["measure", "result"], rows)


async def _measure(url: str) -> list[list[str]]:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        announce("Timing first tokens")
        added = [await _first_token_s(http, url) - STEP_S for _ in range(FIRST_TOKEN_SAMPLES)]
        median, slow = statistics.median(added), statistics.quantiles(added, n=20)[-1]
        rows = [["added to the first token", f"{median * 1000:.1f} ms (p95 {slow * 1000:.1f})"]]

        announce("Measuring the idle cluster")
        idle_cores = await _cores_used(IDLE_S)
        rows.append(["CPU when idle", f"{idle_cores:.3f} cores"])
        for length in ANSWER_TOKENS:
            announce(f"Streaming {length}-token answers")
            cores, rate = await _under_load(http, url, length)
            cost = f"{(cores - idle_cores) / rate * 1e6:.0f} µs above idle, at {rate:.0f} tokens/s"
            rows.append([f"CPU for each token, {length}-token answers", cost])
    return rows


async def _first_token_s(http: aiohttp.ClientSession, url: str) -> float:
    sent_at = time.perf_counter()
    times = [time.perf_counter() async for _ in stream_events(http, url, CHAT | {"max_tokens": 2})]
    return times[0] - sent_at


async def _under_load(http: aiohttp.ClientSession, url: str, length: int) -> tuple[float, float]:
    """The server's cores in use, and its tokens a second."""
    tokens = 0

    async def keep_asking(delay_s: float) -> None:
        nonlocal tokens
        await asyncio.sleep(delay_s)  # Callers do not arrive in step with each other.
        while True:
            async for event in stream_events(http, url, CHAT | {"max_tokens": length}):
                tokens += len(event["choices"])

    async with asyncio.TaskGroup() as group:
        spacing_s = length * STEP_S / STREAMS
        callers = [group.create_task(keep_asking(index * spacing_s)) for index in range(STREAMS)]
        await asyncio.sleep(length * STEP_S + 1)
        tokens, started_at = 0, time.perf_counter()
        cores = await _cores_used(LOADED_S)
        rate = tokens / (time.perf_counter() - started_at)
        for caller in callers:
            caller.cancel()
    return cores, rate


async def _cores_used(seconds: float) -> float:
    """The cores used over this time by Ray's processes, which are this one's descendants."""
    processes = psutil.Process().children(recursive=True)

    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = cpu_seconds()
    await asyncio.sleep(seconds)
    return (cpu_seconds() - before) / seconds
