"""The producer's I/O: answers each pull on a connection of its own, as the core directs."""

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
from hotstage.kv_transfer.pieces import cut
from hotstage.kv_transfer.proof import PatternSender
from hotstage.kv_transfer.transports.interface import Transport, TransportError
from hotstage.net import Connection, PeerError
from hotstage.protos.transfer_pb2 import Frame, HandshakeReply, HandshakeRequest, PullRequest

log = logging.getLogger(__name__)

HEARTBEAT_S = 1.0


@dataclass(slots=True)
class _Read:
    connection: Connection
    task: asyncio.Task[None] = field(init=False)
    orders: asyncio.Queue[SendLayers] = field(default_factory=asyncio.Queue)  # One a layer at most.


class Sender:
    """Serves the connections of consumers: handshakes by itself, and pulls by the core's orders."""

    def __init__(
        self, kv: KVMemory, transports: list[Transport], notify: Callable[[HandoffEvent], None]
    ) -> None:
        self._layout = kv.layout
        self._pattern = PatternSender(kv)
        self._transports = {transport.name: transport for transport in transports}
        self._notify = notify
        self._reads: dict[int, _Read] = {}
        self._read_ids = itertools.count()

    async def accept(self, connection: Connection) -> None:
        read_id = next(self._read_ids)
        read = self._reads[read_id] = _Read(connection)
        read.task = asyncio.create_task(self._serve(read_id, read))

    def send(self, order: SendLayers) -> None:
        self._reads[order.read_id].orders.put_nowait(order)

    def stop(self, order: StopRead) -> None:
        read = self._reads[order.read_id]
        read.connection.send(Frame(refusal=order.reason))
        read.task.cancel()

    def close(self) -> None:
        for read in self._reads.values():
            read.task.cancel()

    async def _serve(self, read_id: int, read: _Read) -> None:
        try:
            frame = await expect(read.connection, "request", "handshake")
            if frame.HasField("request"):
                await self._serve_pull(read_id, read, frame.request)
            else:
                await self._serve_handshake(read.connection, frame.handshake)
        except PeerError as error:
            log.debug("A read ended early: %s", error)  # The consumer reports it, if it matters.
        finally:
            read.connection.close()
            del self._reads[read_id]
            self._notify(ReadEnded(read_id))

    async def _serve_handshake(self, connection: Connection, handshake: HandshakeRequest) -> None:
        """Sends the pattern whenever it is asked for, until the consumer hangs up."""
        if objection := self._layout.objection(handshake.layout):
            connection.send(Frame(mismatch=objection))
            return
        try:
            transport = self._transport(handshake.transport)
            reply = HandshakeReply(
                metadata=await transport.metadata(), pattern_seed=self._pattern.seed
            )
            connection.send(Frame(reply=reply))
            while (await connection.receive(Frame)).prove:
                await self._pattern.send(transport, connection)
        except (
            TransportError,
            RuntimeError,
        ) as error:  # torch raises the latter for a failed copy.
            connection.send(Frame(refusal=str(error)))

    async def _serve_pull(self, read_id: int, read: _Read, request: PullRequest) -> None:
        transport = self._transport(request.transport)
        most_blocks = transport.piece_bytes // self._layout.block_bytes
        self._notify(ReadRequested(read_id, request))
        sent = 0
        while sent < self._layout.layers:
            order = await _next_order(read)
            for piece in cut(order.layers, order.manifest.block_ids, most_blocks):
                await transport.send(piece, read.connection)
                await read.connection.drain()
                await asyncio.sleep(0)  # Let steps and other reads in between pieces.
            sent = order.layers.stop
        await expect(read.connection, "copied")
        # The core keeps the blocks until ReadEnded, so what was copied was still this KV.
        read.connection.send(Frame(confirmed=True))

    def _transport(self, name: str) -> Transport:
        if name not in self._transports:
            raise TransportError("the producer does not offer it")
        return self._transports[name]


async def _next_order(read: _Read) -> SendLayers:
    """Waits for the next layers, with heartbeats, since they take as long as their step."""
    while True:
        try:
            async with asyncio.timeout(HEARTBEAT_S):
                return await read.orders.get()
        except TimeoutError:
            read.connection.send(Frame())
            await read.connection.drain()  # Notices a consumer that has gone.
