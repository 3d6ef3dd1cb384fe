"""Which transport a consumer uses for each producer: the fastest that passes a trial hand-off.

They agree on it over a connection that then stays open. When it closes the producer is gone, and
whatever was mapped of its memory is let go, so that its successor can have that memory.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from hotstage.kv_transfer import nixl
from hotstage.kv_transfer.frames import MismatchError, RefusalError, expect
from hotstage.kv_transfer.handoff import PeerMet
from hotstage.kv_transfer.layout import KVMemory, TransportChoice
from hotstage.kv_transfer.mapped import Mapped
from hotstage.kv_transfer.proof import Prover
from hotstage.kv_transfer.stalls import STALL_LIMIT_S, Stalls
from hotstage.kv_transfer.tcp import Tcp
from hotstage.kv_transfer.transport import OtherHostError, Source, Transport, TransportError
from hotstage.net import Connection, Network, PeerError
from hotstage.protos.transfer_pb2 import Frame, Knock
from hotstage.protos.worker_pb2 import Address, Meeting

log = logging.getLogger(__name__)


def transports_for(
    kv: KVMemory, host: str, choice: TransportChoice, stalls: Stalls
) -> list[Transport]:
    """Fastest first. On a GPU NIXL is tried even if it is missing, so that the log says so."""
    transports: list[Transport] = [Mapped(kv, stalls)] if choice == "auto" else []
    if choice == "nixl" or (choice == "auto" and (kv.on_gpu or nixl.is_installed())):
        transports.append(nixl.Nixl(kv, host, stalls))
    return [*transports, Tcp(kv)]


@dataclass(frozen=True, slots=True)
class Way:
    transport: Transport
    source: Source
    is_fallback: bool  # A faster one failed.


@dataclass(slots=True)
class _Peer:
    # An error is a result too: often nobody waits for it, and asyncio would log an exception.
    way: asyncio.Future[Way | PeerError] = field(default_factory=asyncio.Future)
    task: asyncio.Task[None] = field(init=False)


class Peers:
    def __init__(
        self,
        network: Network,
        kv: KVMemory,
        transports: list[Transport],
        notify: Callable[[PeerMet], None],
    ) -> None:
        self._network = network
        self._layout = kv.layout
        self._prover = Prover(kv)
        self._transports = transports
        self._notify = notify
        self._peers: dict[str, _Peer] = {}  # By worker id.
        self._tasks: set[asyncio.Task[None]] = set()  # With those that are still unmapping.

    def meet(self, producer: Address) -> None:
        """`notify` hears how it went, and again whenever that changes."""
        if producer.worker_id not in self._peers:
            self._begin(producer, self._transports)

    async def way_to(self, producer: Address) -> Way:
        self.meet(producer)
        way = await asyncio.shield(self._peers[producer.worker_id].way)
        if isinstance(way, PeerError):
            raise PeerError(str(way))
        return way

    def give_up(self, producer: Address, way: Way, error: TransportError) -> None:
        """Later pulls from this producer take a slower way."""
        peer = self._peers.get(producer.worker_id)
        if peer and peer.way.done() and peer.way.result() is way:
            _warn(producer, way.transport, error)
            peer.task.cancel()
            self._begin(producer, self._transports[self._transports.index(way.transport) + 1 :])

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _begin(self, producer: Address, transports: list[Transport]) -> None:
        peer = self._peers[producer.worker_id] = _Peer()
        peer.task = asyncio.create_task(self._keep(peer, producer, transports))
        self._tasks.add(peer.task)
        peer.task.add_done_callback(self._tasks.discard)

    async def _keep(self, peer: _Peer, producer: Address, transports: list[Transport]) -> None:
        async with contextlib.AsyncExitStack() as held:
            try:
                way, connection = await self._agree(producer, transports, held)
                peer.way.set_result(way)
                self._notify(PeerMet(Meeting(producer_id=producer.worker_id)))
                await connection.read(1)  # Nothing more comes, so this ends with the producer.
            except Exception as error:
                reason = str(error) or repr(error)
                if not peer.way.done():
                    peer.way.set_result(PeerError(reason))
                is_final = isinstance(error, MismatchError)
                meeting = Meeting(producer_id=producer.worker_id, failure=reason, is_final=is_final)
                self._notify(PeerMet(meeting))
            finally:
                peer.way.cancel()
                if self._peers.get(producer.worker_id) is peer:
                    del self._peers[producer.worker_id]

    async def _agree(
        self, producer: Address, transports: list[Transport], held: contextlib.AsyncExitStack
    ) -> tuple[Way, Connection]:
        """What the pair goes on using is closed with `held`."""
        failures: list[tuple[Transport, PeerError]] = []
        for transport in transports:
            async with contextlib.AsyncExitStack() as opened:
                # A connection for each: a proof that fails may leave pieces unread.
                connection = await self._network.connect(producer.host, producer.port)
                opened.callback(connection.close)
                try:
                    source = await self._try(transport, connection, opened)
                except OtherHostError:
                    continue
                except (RefusalError, TransportError) as error:
                    failures.append((transport, error))
                    continue
                held.push_async_exit(opened.pop_all())
            for failed, cause in failures:
                _warn(producer, failed, cause)
            is_fallback = bool(failures) or transports != self._transports
            return Way(transport, source, is_fallback), connection
        causes = " ".join(f"{one.name}: {cause}. {one.cure}" for one, cause in failures)
        raise MismatchError(f"no transport works between the two. {causes}")

    async def _try(
        self, transport: Transport, connection: Connection, opened: contextlib.AsyncExitStack
    ) -> Source:
        connection.send(Frame(knock=Knock(layout=str(self._layout), transport=transport.name)))
        # The producer may be mapping this worker's pool just now.
        welcome = (await expect(connection, "welcome", timeout_s=STALL_LIMIT_S)).welcome
        try:
            source = await transport.reach(welcome.door)
            opened.push_async_callback(source.close)
            await self._prover.prove(source, connection, welcome.pattern_seed)
        except RuntimeError as error:  # As torch reports a copy that the device cannot make.
            raise TransportError(f"a trial copy failed ({error})") from None
        return source


def _warn(producer: Address, transport: Transport, error: PeerError) -> None:
    message = "KV from %s will take a slower way than %s: %s. %s"
    log.warning(message, producer.worker_id, transport.name, error, transport.cure)
