"""The consumer's I/O: copies offered KV into this worker's blocks."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import numpy as np

from hotstage.kv_transfer.frames import expect
from hotstage.kv_transfer.handoff import (
    HandoffEvent,
    PullFailed,
    PullSucceeded,
    StartHandshake,
    StartPull,
    StopPull,
)
from hotstage.kv_transfer.layout import KVMemory
from hotstage.kv_transfer.peers import Channels
from hotstage.kv_transfer.pieces import layers_of
from hotstage.kv_transfer.transports.interface import PoolReader, Transport, TransportError
from hotstage.net import Connection, Network, PeerError
from hotstage.protos.transfer_pb2 import Frame
from hotstage.scheduler.sequence import AttemptKey


class Receiver:
    """Runs each pull that the core orders as a task, and tells the core how it ended."""

    def __init__(
        self,
        network: Network,
        kv: KVMemory,
        transports: list[Transport],
        notify: Callable[[HandoffEvent], None],
    ) -> None:
        self._layout = kv.layout
        self._network = network
        self._channels = Channels(network, kv, transports, notify)
        self._notify = notify
        self._tasks: dict[AttemptKey, asyncio.Task[PullSucceeded]] = {}

    def handshake(self, order: StartHandshake) -> None:
        self._channels.handshake(order.producer)

    def start(self, order: StartPull) -> None:
        key = AttemptKey.of(order.offer)
        self._tasks[key] = asyncio.create_task(self._pull(order))
        self._tasks[key].add_done_callback(lambda _: self._finish(key))

    def stop(self, order: StopPull) -> None:
        self._tasks[order.key].cancel()

    def close(self) -> None:
        self._channels.close()

    def _finish(self, key: AttemptKey) -> None:
        task = self._tasks.pop(key)
        if task.cancelled():
            self._notify(PullFailed(key, "the pull was stopped"))
        elif error := task.exception():
            self._notify(PullFailed(key, str(error) or repr(error)))
        else:
            self._notify(task.result())

    async def _pull(self, order: StartPull) -> PullSucceeded:
        """Copies one manifest. No block is written after this has returned or raised."""
        offer = order.offer
        channel = await self._channels.channel_to(offer.producer)
        connection = await self._network.connect(offer.producer.host, offer.producer.port)
        with contextlib.closing(connection):
            connection.send(Frame(request=order.request(self._layout, channel.transport.name)))
            try:
                moving_s = await self._copy_pieces(
                    connection, channel.reader, order.manifest.block_ids
                )
            except TransportError as error:
                self._channels.give_up(offer.producer, channel, error)
                raise
            connection.send(Frame(copied=True))
            await expect(connection, "confirmed")
        return PullSucceeded(
            AttemptKey.of(offer), channel.transport.name, moving_s, channel.is_fallback
        )

    async def _copy_pieces(
        self, producer: Connection, reader: PoolReader, blocks: list[int]
    ) -> float:
        """Returns the seconds spent copying, without those spent waiting for layers."""
        moving_s = 0.0
        missing = np.ones((self._layout.layers, len(blocks)), dtype=bool)
        while missing.any():
            piece = (await expect(producer, "piece")).piece
            columns = slice(piece.first_block, piece.first_block + len(piece.producer_blocks))
            slots = missing[layers_of(piece), columns]
            if slots.shape != (piece.layers, len(piece.producer_blocks)) or not slots.all():
                raise PeerError("a piece is repeated or out of range")
            began_at = time.perf_counter()
            await reader.copy(piece, producer, blocks[columns])
            moving_s += time.perf_counter() - began_at
            slots[:] = False
            if missing.any():
                producer.send(Frame())  # A heartbeat, since the producer may have sent everything.
                await asyncio.sleep(0)  # Let steps and other pulls in between pieces.
        return moving_s
