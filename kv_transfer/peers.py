"""Which transport a receiver uses for each holder: the fastest that works between the two.

They agree on it over a connection that then stays open. When it closes the holder is gone, and
whatever was mapped of its memory is let go, so that its successor can have that memory.
"""

import asyncio
import contextlib
import logging
from dataclasses import dataclass, field

from hotstage.kv_transfer import nixl
from hotstage.kv_transfer.frames import RefusalError, expect
from hotstage.kv_transfer.layout import KVLayout, KVMemory, TransportChoice
from hotstage.kv_transfer.mapped import Mapped
from hotstage.kv_transfer.tcp import Tcp
from hotstage.kv_transfer.transport import OtherHostError, Source, Transport, TransportError
from hotstage.net import Connection, Network, PeerError
from hotstage.protos.transfer_pb2 import Frame, Knock
from hotstage.protos.worker_pb2 import Address

log = logging.getLogger(__name__)


def transports_for(kv: KVMemory, host: str, choice: TransportChoice) -> list[Transport]:
    """Fastest first. On a GPU NIXL is tried even if it is missing, so that the log says so."""
    transports: list[Transport] = [Mapped(kv)] if choice == "auto" else []
    if choice == "nixl" or (choice == "auto" and (kv.on_gpu or nixl.is_installed())):
        transports.append(nixl.Nixl(kv, host))
    return [*transports, Tcp(kv)]


@dataclass(frozen=True, slots=True)
class Way:
    transport: str
    source: Source
    is_fallback: bool  # A faster one failed.


@dataclass(slots=True)
class _Peer:
    way: asyncio.Future[Way] = field(default_factory=asyncio.Future)
    task: asyncio.Task[None] = field(init=False)


class Peers:
    def __init__(self, network: Network, layout: KVLayout, transports: list[Transport]) -> None:
        self._network = network
        self._layout = layout
        self._transports = transports
        self._peers: dict[str, _Peer] = {}  # By worker id.

    async def way_to(self, holder: Address) -> Way:
        if holder.worker_id not in self._peers:
            self._meet(holder, self._transports)
        return await asyncio.shield(self._peers[holder.worker_id].way)

    def give_up(self, holder: Address, way: Way, error: TransportError) -> None:
        """Later pulls from this holder take a slower way."""
        peer = self._peers.get(holder.worker_id)
        if peer and peer.way.done() and peer.way.result() is way:
            _warn(holder, way.transport, error)
            peer.task.cancel()
            names = [transport.name for transport in self._transports]
            self._meet(holder, self._transports[names.index(way.transport) + 1 :])

    def close(self) -> None:
        for peer in self._peers.values():
            peer.task.cancel()

    def _meet(self, holder: Address, transports: list[Transport]) -> None:
        peer = self._peers[holder.worker_id] = _Peer()
        peer.task = asyncio.create_task(self._keep(peer, holder, transports))

    async def _keep(self, peer: _Peer, holder: Address, transports: list[Transport]) -> None:
        try:
            connection = await self._network.connect(holder.host, holder.port)
            with contextlib.closing(connection):
                way = await self._agree(connection, holder, transports)
                with contextlib.closing(way.source):
                    peer.way.set_result(way)
                    await connection.read(1)  # Nothing more comes, so this ends with the holder.
        except Exception as error:
            if not peer.way.done():
                peer.way.set_exception(error)
        finally:
            peer.way.cancel()
            if self._peers.get(holder.worker_id) is peer:
                del self._peers[holder.worker_id]

    async def _agree(
        self, connection: Connection, holder: Address, transports: list[Transport]
    ) -> Way:
        is_fallback = transports != self._transports
        for transport in transports:
            connection.send(Frame(knock=Knock(layout=str(self._layout), transport=transport.name)))
            try:
                door = (await expect(connection, "door")).door
                return Way(transport.name, await transport.reach(door), is_fallback)
            except OtherHostError:
                continue
            except (RefusalError, TransportError) as error:
                _warn(holder, transport.name, error)
                is_fallback = True
        raise PeerError("the holder has no transport in common with this worker")


def _warn(holder: Address, transport: str, error: PeerError) -> None:
    message = "KV from %s will take a slower way than %s: %s."
    log.warning(message, holder.worker_id, transport, error)
