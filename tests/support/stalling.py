"""A toy worker in a process of its own, which stalls when it maps a pool, as torch does."""

import asyncio
import ctypes
import os
import signal
from concurrent.futures import ThreadPoolExecutor

from hotstage.kv_transfer import stalls
from hotstage.net import Network
from hotstage.roles import build_core
from hotstage.worker.links import RouterLinks
from hotstage.worker.loop import Worker
from tests.support.toy import ToyEngine

NETWORK = Network(b"secret")
STALL_S = 3


def hold_the_gil():
    ctypes.PyDLL(None).usleep(STALL_S * 1_000_000)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


class StallingEngine(ToyEngine):
    """Its steps wait for the gate. Once `is_armed` is set, mapping a pool calls `stall`."""

    def __init__(self, gate, is_armed, stall):
        super().__init__(kv_blocks=64)
        self._gate = gate
        self._thread = ThreadPoolExecutor(max_workers=1)
        map_pool = self.kv.peer

        def map_slowly(handle):
            if is_armed.is_set():
                stall()
            return map_pool(handle)

        self.kv.peer = map_slowly

    def submit(self, step, on_layers):
        return self._thread.submit(self._run, step, on_layers)

    def _run(self, step, on_layers):
        self._gate.wait()
        return super().submit(step, on_layers).result()


def work(parent, role, gate, is_armed, stall):
    async def serve():
        links = await RouterLinks(NETWORK, role, "127.0.0.1").listen()
        worker = Worker(StallingEngine(gate, is_armed, stall), links, build_core)
        await worker.start(max_context=256)
        parent.send(links.address)
        await asyncio.to_thread(parent.poll, None)  # Until the parent has gone.

    if stall is freeze:
        stalls.STALL_LIMIT_S = STALL_S  # So that the test is short.
    asyncio.run(serve())
