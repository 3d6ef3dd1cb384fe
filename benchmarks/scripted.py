"""The engine and the traffic for real clusters whose answers follow a script."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from hotstage.engine.interface import Engine, EngineSettings
from hotstage.engine.load import load_engine
from hotstage.kv_transfer.layout import KVLayout
from hotstage.models.checkpoint import Checkpoint
from hotstage.step import Sample, Step
from hotstage.tools.load.calls import Call, Reply
from hotstage.tools.load.generator import replay
from hotstage.tools.load.http import HttpServer
from hotstage.tools.sim.scripted import NoopEngine, scripted_prompt, scripted_samples

STEP_S = 0.02  # Of the no-op engine.

Compute = Callable[[Step, Callable[[int], None]], Future[Any]]


class ScriptedEngine:
    """Reports the script's tokens for each step, once `compute` has taken its time over it."""

    def __init__(self, engine: Engine, compute: Compute, eos_id: int) -> None:
        self.kv, self.exact, self.fingerprint = engine.kv, engine.exact, engine.fingerprint
        self._compute = compute
        self._eos_id = eos_id

    def submit(self, step: Step, on_layers: Callable[[int], None]) -> Future[list[Sample]]:
        scripted: Future[list[Sample]] = Future()

        def report(computed: Future[Any]) -> None:
            if error := computed.exception():
                scripted.set_exception(error)
            else:
                scripted.set_result(scripted_samples(step, self._eos_id))

        self._compute(step, on_layers).add_done_callback(report)
        return scripted


def load_scripted_engine(checkpoint: Checkpoint, settings: EngineSettings) -> Engine:
    """Returns an engine that does all the real model's work, and replaces only its tokens."""
    engine = load_engine(checkpoint, settings)
    return ScriptedEngine(engine, engine.submit, checkpoint.eos_ids[0])


def load_noop_engine(checkpoint: Checkpoint, settings: EngineSettings) -> Engine:
    """Returns an engine that only sleeps, so that all the CPU time left is serving's own.

    Its KV has the real model's size, so hand-offs copy and check as many bytes as ever.
    """
    layout = KVLayout.of(settings.cache_spec(checkpoint.architecture), contents="no-op")
    thread = ThreadPoolExecutor(max_workers=1)

    def sleep(step: Step, on_layers: Callable[[int], None]) -> Future[None]:
        return thread.submit(time.sleep, STEP_S)

    return ScriptedEngine(NoopEngine(settings.kv_blocks, layout), sleep, checkpoint.eos_ids[0])


class ScriptedServer(HttpServer):
    def request(self, call: Call, salt: str) -> tuple[str, dict[str, Any]]:
        return "completions", {
            "prompt": scripted_prompt(call, salt),
            "max_tokens": call.output_tokens if call.sends_max_tokens else None,
            "temperature": 0,
            "seed": call.prompt_tokens + call.output_tokens,
        }


async def replay_scripted(url: str, calls: list[Call]) -> list[Reply]:
    async with ScriptedServer(url) as server:
        server.routes = {call.route for call in calls}
        return await replay(server, calls)
