"""The receiver's I/O: copies offered KV into this worker's blocks.

Frames always come over TCP. The bytes come from the holder's pool if it can be mapped, which
means that it is on this host, and follow each frame otherwise.
"""

import asyncio
from collections.abc import Callable

import numpy as np

from hotstage.core.sequence import Key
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
from hotstage.kv_transfer.wire import SILENCE_LIMIT_S, TransferError, Wire
from hotstage.protos.worker_pb2 import Address, Frame, Offer, Piece, PullRequest


class Puller:
    def __init__(self, kv: KVMemory, notify: Callable[[HandoffEvent], None]) -> None:
        self._kv = kv
        self._notify = notify
        self._tasks: dict[Key, asyncio.Task[str]] = {}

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
        shared = await self._attach(offer.holder)
        async with asyncio.timeout(SILENCE_LIMIT_S):
            wire = Wire(*await asyncio.open_connection(offer.holder.host, offer.holder.port))
        try:
            request = PullRequest(offer=offer, layout=str(layout), shared_memory=bool(shared))
            await wire.send(Frame(request=request))
            missing = np.ones((layout.layers, len(blocks)), dtype=bool)
            while missing.any():
                piece = (await wire.receive("piece")).piece
                columns = slice(piece.first_block, piece.first_block + len(piece.holder_blocks))
                slots = missing[layers_of(piece), columns]
                if slots.shape != (piece.layers, len(piece.holder_blocks)) or not slots.all():
                    raise TransferError("a piece is repeated or out of range")
                data = await self._fetch(piece, wire, shared)
                self._kv.write(layers_of(piece), blocks[columns], data)
                slots[:] = False
                await asyncio.sleep(0)  # Let steps and other pulls in between pieces.
            await wire.send(Frame(copied=True))
            await wire.receive("confirmed")
        finally:
            wire.close()
        return "shm" if shared else "tcp"

    async def _attach(self, holder: Address) -> SharedKV | None:
        """Mapped for one pull only, so that a dead holder's memory is not kept alive."""
        if not holder.pool_socket:
            return None
        try:
            return await asyncio.to_thread(SharedKV.attach, self._kv.layout, holder.pool_socket)
        except (OSError, ValueError):  # Another host, or another layout, which it will refuse.
            return None

    async def _fetch(self, piece: Piece, wire: Wire, shared: SharedKV | None) -> Bytes:
        if shared:
            data = shared.read(layers_of(piece), list(piece.holder_blocks))
        else:
            shape = (piece.layers, len(piece.holder_blocks), self._kv.layout.block_bytes)
            data = np.frombuffer(await wire.read(int(np.prod(shape))), np.uint8).reshape(shape)
        if checksum(piece, data) != piece.checksum:
            raise TransferError(f"layer {piece.first_layer} failed its checksum")
        return data
