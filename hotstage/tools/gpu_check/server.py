"""`hotstage serve` as a user runs it: a command of its own, which is reached only over HTTP."""

import asyncio
import contextlib
import re
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from hotstage.client import RefusedError, key_headers
from hotstage.cluster import LOGS_FOLDER
from hotstage.tools.gpu_check.checkpoint import written_model
from hotstage.tools.gpu_check.processes import echo
from hotstage.tools.gpu_check.scale import Scale

POLL_INTERVAL_S = 0.1
STOP_LIMIT_S = 15.0
LOG_LINES = 40  # Of each of Ray's logs, after a failure.


@dataclass(frozen=True, slots=True, kw_only=True)
class ServeProcess:
    url: str
    http: aiohttp.ClientSession
    model_folder: Path
    welcome: str  # All that it had printed when it was ready.
    start_s: float

    async def status(self) -> Any:
        async with self.http.get(f"{self.url}/status", raise_for_status=True) as response:
            return await response.json()

    async def post(self, path: str, body: dict[str, Any], headers: dict[str, str]) -> Any:
        async with self.http.post(self.url + path, json=body, headers=headers) as response:
            if response.status != 200:
                raise RefusedError(await response.read(), response.status)
            return await response.json()


@contextlib.asynccontextmanager
async def serving(scale: Scale, *flags: str) -> AsyncIterator[ServeProcess]:
    """Runs `hotstage serve` within the block. The phase's deadline bounds every wait here."""
    model_folder = await written_model(scale)
    state_dir = Path(tempfile.mkdtemp(prefix="state-", dir=scale.scratch))
    places = ["--model", str(model_folder), "--state-dir", str(state_dir)]
    print(" ".join(["hotstage serve", *flags]))
    began_at, lines = time.monotonic(), list[str]()
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "hotstage", "serve", "--port", "0", "--grpc-port", "0"),
        *(*places, *flags),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        limit=1 << 24,  # Bytes in a line. A compiler's error can be long.
    )
    echoing, has_failed = asyncio.create_task(echo(process, lines)), True
    try:
        while not (address := re.search(r"curl (\S+)/v1/", "".join(lines))):
            if process.returncode is not None:
                raise ChildProcessError(f"hotstage serve did not start: {''.join(lines[-1:])}")
            await asyncio.sleep(POLL_INTERVAL_S)
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None),
            headers=key_headers(),
        ) as http:
            yield ServeProcess(
                url=address[1],
                http=http,
                model_folder=model_folder,
                welcome="".join(lines),
                start_s=time.monotonic() - began_at,
            )
        has_failed = False
    finally:
        await _stop(process)
        echoing.cancel()
        if has_failed:
            _print_logs(state_dir / LOGS_FOLDER)
    if process.returncode != 0:
        raise ChildProcessError(f"After Ctrl-C, hotstage serve ended with {process.returncode}.")


async def _stop(process: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.send_signal(signal.SIGINT)
        try:
            await asyncio.wait_for(process.wait(), STOP_LIMIT_S)
        except TimeoutError:
            process.kill()


def _print_logs(folder: Path) -> None:
    """Prints the ends of Ray's logs, since the machine may be gone before anyone reads them."""
    for file in sorted([*folder.glob("serve/*.log"), *folder.glob("*.err")]):
        if lines := file.read_text(errors="replace").splitlines()[-LOG_LINES:]:
            print(f"The end of {file.name}:", *lines, sep="\n  | ")
