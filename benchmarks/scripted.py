"""Traffic for a real cluster whose engines follow the script."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from hotstage.engine.interface import EngineSettings
from hotstage.engine.load import load_engine
from hotstage.models.checkpoint import Checkpoint
from hotstage.step import Sample, Step
from hotstage.tools.load.calls import Call, Reply
from hotstage.tools.load.generator import replay
from hotstage.tools.load.http import HttpServer
from hotstage.tools.sim.scripted import scripted_prompt, scripted_tokens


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
