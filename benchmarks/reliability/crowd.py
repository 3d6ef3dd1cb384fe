"""`python -m benchmarks crowd`: thousands of open streams, and a caller that stops reading."""

import asyncio
import resource
import statistics

import aiohttp
import psutil

from benchmarks.clusters import cpu_cluster
from benchmarks.scripted import load_noop_engine
from benchmarks.table import print_table
from hotstage.errors import SetupError
from hotstage.launch.options import Options
from hotstage.progress import announce
from hotstage.tools.load.calls import Call
from hotstage.tools.load.generator import Run
from hotstage.tools.load.http import HttpServer

CALL = Call(at_s=0, prompt_tokens=8, output_tokens=96)
LONG_CALL = Call(at_s=0, prompt_tokens=8, output_tokens=200)  # None ends before the last is open.
POLICY = {"classes": {"interactive": {"slo": "none"}}, "workers": {"kv_tokens": 400_000}}
GREEDY = {"prompt": "Hi", "n": 32, "max_tokens": 2000, "ignore_eos": True, "stream": True}
BYSTANDERS = 8


def report(streams: int) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with cpu_cluster(Options(), POLICY, load_noop_engine) as cluster:
        asyncio.run(_measure(cluster.url, streams))


async def _measure(url: str, streams: int) -> None:
    async with HttpServer(url) as server:
        server.model = await server.first_model()
        status = await server.status()
        assert status is not None
        router = psutil.Process(status["routers"][0]["pid"])
        rows = [await _beside_a_greedy_caller(server, router, reads) for reads in (True, False)]
        columns = ["that caller", "others' time for each token", "router's growth"]
        print_table(f"Beside a call of {GREEDY['n']} long choices", columns, rows)

        announce(f"Opening {streams} streams")
        run = Run(server)
        sending = asyncio.create_task(run.send_on_time([LONG_CALL] * streams))
        most_open = 0
        while not sending.done():
            if status := await server.status():
                most_open = max(most_open, status["classes"][0]["open"])
            await asyncio.sleep(0.5)
        await sending
    finished = sum(reply.ending == "finished" for reply in run.replies)
    print(f"{finished} of {streams} streams finished. The router had up to {most_open} open.")
    if errors := [reply.error for reply in run.replies if reply.error]:
        raise SetupError(f"{len(errors)} failed. The first: {errors[0]}")


async def _beside_a_greedy_caller(
    server: HttpServer, router: psutil.Process, reads: bool
) -> list[str]:
    """Times other callers for as long as one very large call is being served."""
    announce("Beside a caller that " + ("reads" if reads else "has stopped reading"))
    run, before_bytes = Run(server), router.memory_info().rss
    async with aiohttp.ClientSession() as http, asyncio.TaskGroup() as group:
        response = await http.post(f"{server.url}/v1/completions", json=GREEDY)
        if reads:
            group.create_task(_discard(response))
        while (status := await server.status()) and status["classes"][0]["open"]:
            await asyncio.gather(*(run.ask(CALL) for _ in range(BYSTANDERS)))
        growth_mb = (router.memory_info().rss - before_bytes) / 1e6
    tpot_ms = statistics.median(reply.tpot_s for reply in run.replies) * 1000
    return ["reads" if reads else "has stopped", f"{tpot_ms:.1f} ms", f"{growth_mb:.0f} MB"]


async def _discard(response: aiohttp.ClientResponse) -> None:
    async for _ in response.content.iter_any():
        pass
