"""The receiver's I/O: copies offered KV into this worker's blocks.

Frames always come over TCP. The bytes come from the holder's pool if it can be mapped, which
means that it is on this host, and follow each frame otherwise.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable

import numpy as np

from hotstage.core.sequence import Key
from hotstage.kv_transfer.frames import expect
from hotstage.kv_transfer.handoff import (
    HandoffEvent,
    PullFailed,
    PullSucceeded,
    StartPull,
    StopPull,
)
from hotstage.kv_transfer.layout import Bytes, KVMemory
from hotstage.kv_transfer.pieces import checksum, layers_of
from hotstage.kv_transfer.shm import SharedKV
from hotstage.net import Connection, PeerError, connect, deadline
from hotstage.protos.worker_pb2 import Frame, Offer, Piece, PullRequest

# A mapping is costly to make, but keeps a holder's memory alive even after that holder has died.
MAPPING_LIFE_S = 10.0


class Puller:
    def __init__(self, kv: KVMemory, notify: Callable[[HandoffEvent], None]) -> None:
        self._kv = kv
        self._notify = notify
        self._tasks: dict[Key, asyncio.Task[str]] = {}
        self._mapped: dict[str, SharedKV] = {}  # By the path of the holder's socket.

    def start(self, order: StartPull) -> None:
        key = Key.of(order.offer)
        self._tasks[key] = asyncio.create_task(self._pull(order.offer, order.blocks))
        self._tasks[key].add_done_callback(lambda _: self._finish(key))

    def stop(self, order: StopPull) -> None:
        self._tasks[order.key].cancel()

    def _finish(self, key: Key) -> None:
        task = self._tasks.pop(key)
        if task.cancelled():
            self._notify(PullFailed(key, "the pull was stopped"))
        elif error := task.exception():
            self._notify(PullFailed(key, str(error) or repr(error)))
        else:
            self._notify(PullSucceeded(key, transport=task.result()))

    async def _pull(self, offer: Offer, blocks: list[int]) -> str:
        """Returns the name of the transport. Writes nothing once it has returned or raised."""
        layout = self._kv.layout
        shared = await self._attach(offer.holder.pool_socket)
        connection = await connect(offer.holder.host, offer.holder.port)
        try:
            request = PullRequest(offer=offer, layout=str(layout), shared_memory=bool(shared))
            connection.send(Frame(request=request))
            missing = np.ones((layout.layers, len(blocks)), dtype=bool)
            while missing.any():
                piece = (await expect(connection, "piece")).piece
                columns = slice(piece.first_block, piece.first_block + len(piece.holder_blocks))
                slots = missing[layers_of(piece), columns]
                if slots.shape != (piece.layers, len(piece.holder_blocks)) or not slots.all():
                    raise PeerError("a piece is repeated or out of range")
                data = await self._fetch(piece, connection, shared)
                self._kv.write(layers_of(piece), blocks[columns], data)
                slots[:] = False
                if missing.any():
                    connection.send(Frame())  # The holder may have sent all, and be waiting.
                    await asyncio.sleep(0)  # Let steps and other pulls in between pieces.
            connection.send(Frame(copied=True))
            await expect(connection, "confirmed")
        finally:
            connection.close()
        return "shm" if shared else "tcp"

    async def _attach(self, path: str) -> SharedKV | None:
        if path and path not in self._mapped:
            # It fails if the holder is on another host, or has a layout that it will refuse.
            with contextlib.suppress(OSError, ValueError):
                self._mapped[path] = await asyncio.to_thread(SharedKV.attach, self._kv.layout, path)
                asyncio.get_running_loop().call_later(MAPPING_LIFE_S, self._mapped.pop, path, None)
        return self._mapped.get(path)

    async def _fetch(self, piece: Piece, connection: Connection, shared: SharedKV | None) -> Bytes:
        if shared:
            data = shared.read(layers_of(piece), list(piece.holder_blocks))
        else:
            shape = (piece.layers, len(piece.holder_blocks), self._kv.layout.block_bytes)
            async with deadline():
                payload = await connection.read(math.prod(shape))
            data = np.frombuffer(payload, np.uint8).reshape(shape)
        if checksum(piece, data) != piece.checksum:
            raise PeerError(f"layer {piece.first_layer} failed its checksum")
        return data
