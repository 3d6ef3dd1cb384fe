"""Replays open-loop traffic against a real cluster whose engines follow the script."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future

import aiohttp

from hotstage.client import RefusedError, stream_events
from hotstage.core.step import Sample, Step
from hotstage.engine.checkpoint import Checkpoint
from hotstage.engine.interface import EngineSettings
from hotstage.engine.load import load_engine
from hotstage.sim.scripted import FIRST_WORD, scripted_tokens
from hotstage.sim.traffic import Call, Reply

REPLY_TIMEOUT_S = 3600.0


class ScriptedEngine:
    """The real engine does all its work. Only the tokens that it reports are replaced."""

    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings) -> None:
        self._engine = engine = load_engine(checkpoint, settings)
        self.kv, self.exact, self.fingerprint = engine.kv, engine.exact, engine.fingerprint
        self._eos_id = checkpoint.eos_ids[0]

    def submit(self, step: Step, on_layers: Callable[[int], None]) -> Future[list[Sample]]:
        scripted: Future[list[Sample]] = Future()

        def replace(real: Future[list[Sample]]) -> None:
            if error := real.exception():
                scripted.set_exception(error)
            else:
                scripted.set_result(list(map(Sample, scripted_tokens(step, self._eos_id))))

        self._engine.submit(step, on_layers).add_done_callback(replace)
        return scripted


async def replay(url: str, calls: list[Call]) -> list[Reply]:
    """Latency counts from when each call was due to be sent."""
    began_at = time.perf_counter()

    async def ask(http: aiohttp.ClientSession, call: Call) -> Reply:
        await asyncio.sleep(began_at + call.at_s - time.perf_counter())
        body = {
            "prompt": list(range(FIRST_WORD, FIRST_WORD + call.prompt_tokens)),
            "max_tokens": call.output_tokens if call.sends_max_tokens else None,
            "temperature": 0,
            "seed": call.prompt_tokens + call.output_tokens,
        }
        address, headers = f"{url}/routes/{call.route}/v1/completions", {"x-tenant": call.tenant}
        times = []
        with contextlib.suppress(RefusedError):
            async for event in stream_events(http, address, body, headers):
                times += [time.perf_counter() - began_at] * len(event["choices"])
        return Reply(call, times)

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(REPLY_TIMEOUT_S)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
        return await asyncio.gather(*(ask(http, call) for call in calls))
