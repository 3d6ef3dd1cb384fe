"""A real cluster of one worker that has every core, as one user of a laptop would run it."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from hotstage.cluster import running_cluster
from hotstage.errors import SetupError
from hotstage.launch.options import Options
from hotstage.launch.prepare import prepare
from hotstage.load.calls import Call, Reply
from hotstage.load.generator import Run


@contextlib.contextmanager
def one_worker(model: str | None, policy: dict[str, Any]) -> Iterator[str]:
    """Yields its URL."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "policy.json")
        file.write_text(json.dumps(policy))
        options = Options(model=model, config=file, prefill=0, port=0, grpc_port=0, device="cpu")
        settings = prepare(options)
        with running_cluster(settings, Path(folder)):
            yield f"http://127.0.0.1:{settings.port}"


async def ask(run: Run, call: Call) -> Reply:
    """Sends it now. A benchmark has no use for a call that fails."""
    reply = await run.ask(replace(call, at_s=run.now_s))
    if not reply.is_served:
        raise SetupError(f"A request of {call.prompt_tokens} tokens failed: {reply.error}")
    return reply
