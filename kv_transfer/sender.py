"""The holder's I/O: answers each pull on a connection of its own, as the core directs."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from hotstage.kv_transfer.frames import expect
from hotstage.kv_transfer.handoff import (
    HandoffEvent,
    ReadEnded,
    ReadRequested,
    SendLayers,
    StopRead,
)
from hotstage.kv_transfer.layout import KVMemory
from hotstage.kv_transfer.pieces import checksum, cut, layers_of
from hotstage.net import Connection, PeerError
from hotstage.protos.worker_pb2 import Frame

log = logging.getLogger(__name__)

HEARTBEAT_S = 1.0


@dataclass(slots=True)
class _Read:
    connection: Connection
    task: asyncio.Task[None] = field(init=False)
    orders: asyncio.Queue[SendLayers] = field(default_factory=asyncio.Queue)  # One a layer at most.


class Sender:
    def __init__(self, kv: KVMemory, notify: Callable[[HandoffEvent], None]) -> None:
        self._kv = kv
        self._notify = notify
        self._reads: dict[int, _Read] = {}
        self._read_ids = itertools.count()

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """The callback for `asyncio.start_server`."""
        read_id = next(self._read_ids)
        read = self._reads[read_id] = _Read(Connection(reader, writer))
        read.task = asyncio.create_task(self._serve(read_id, read))

    def send(self, order: SendLayers) -> None:
        self._reads[order.read_id].orders.put_nowait(order)

    def stop(self, order: StopRead) -> None:
        read = self._reads[order.read_id]
        read.connection.send(Frame(refusal=order.reason))
        read.task.cancel()

    async def _serve(self, read_id: int, read: _Read) -> None:
        try:
            request = (await expect(read.connection, "request")).request
            self._notify(ReadRequested(read_id, request))
            await self._send_layers(read, request.shared_memory)
            await expect(read.connection, "copied")
            # The core keeps the blocks until ReadEnded, so what was copied was still this KV.
            read.connection.send(Frame(confirmed=True))
        except PeerError as error:
            log.debug("A read ended early: %s", error)  # The receiver reports it, if it matters.
        finally:
            read.connection.close()
            del self._reads[read_id]
            self._notify(ReadEnded(read_id))

    async def _send_layers(self, read: _Read, shared_memory: bool) -> None:
        sent = 0
        while sent < self._kv.layout.layers:
            order = await _next_order(read)
            for piece in cut(self._kv.layout, order.layers, order.blocks):
                data = self._kv.read(layers_of(piece), list(piece.holder_blocks))
                piece.checksum = checksum(piece, data)
                payload = b"" if shared_memory else data.ravel().data
                read.connection.send(Frame(piece=piece), payload)
                await read.connection.drain()
                await asyncio.sleep(0)  # Let steps and other reads in between pieces.
            sent = order.layers.stop


async def _next_order(read: _Read) -> SendLayers:
    """A layer takes as long as its step does; heartbeats tell the receiver to keep waiting."""
    while True:
        try:
            async with asyncio.timeout(HEARTBEAT_S):
                return await read.orders.get()
        except TimeoutError:
            read.connection.send(Frame())
            await read.connection.drain()  # Notices a receiver that has gone.
