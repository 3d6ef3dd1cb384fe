"""The hand-off's rules, with no I/O.

The producer offers a request's KV under a lease, as soon as the step that completes it is
submitted. The consumer reserves blocks, pulls each layer once it is stored, checks it, and has
the producer confirm that the lease still held. Only then may it commit. Nobody writes into
another worker's pool, so a late sender can corrupt nothing.

A lease has no timer. Before a read begins, it ends when the router's link closes; after that, when
the read's connection does. Each lease and pull has a manifest, which holds its blocks, so a
cancelled request's blocks are reused only after the last copy has stopped.
"""

from dataclasses import dataclass
from enum import Enum, auto

from hotstage.kv_cache.manager import KVCacheManager
from hotstage.kv_cache.table import BlockTable, Manifest
from hotstage.kv_transfer.layout import KVLayout
from hotstage.protos.transfer_pb2 import PullRequest
from hotstage.protos.worker_pb2 import Address, Handshake, Offer
from hotstage.scheduler.sequence import AttemptKey


@dataclass(frozen=True, slots=True)
class ReadRequested:
    """A consumer asks for an offer's KV. The producer's end of a pull is called a read."""

    read_id: int
    request: PullRequest


@dataclass(frozen=True, slots=True)
class ReadEnded:
    """A read has finished, failed or been stopped, and will touch no block again."""

    read_id: int


@dataclass(frozen=True, slots=True)
class PullSucceeded:
    key: AttemptKey
    transport: str
    moving_s: float  # Spent on the bytes themselves, without the waits for layers.
    is_fallback: bool = False


@dataclass(frozen=True, slots=True)
class PullFailed:
    key: AttemptKey
    reason: str


@dataclass(frozen=True, slots=True)
class HandshakeEnded:
    """The handshake with a producer has passed or failed, or that producer has gone."""

    handshake: Handshake


@dataclass(frozen=True, slots=True)
class StartHandshake:
    producer: Address


@dataclass(frozen=True, slots=True)
class SendLayers:
    read_id: int
    layers: range
    manifest: Manifest


@dataclass(frozen=True, slots=True)
class StopRead:
    read_id: int
    reason: str


@dataclass(frozen=True, slots=True)
class StartPull:
    offer: Offer
    manifest: Manifest

    def request(self, layout: KVLayout, transport: str) -> PullRequest:
        cached = self.manifest.cached_blocks
        return PullRequest(
            offer=self.offer, layout=str(layout), transport=transport, cached_blocks=cached
        )


@dataclass(frozen=True, slots=True)
class StopPull:
    key: AttemptKey


HandoffEvent = ReadRequested | ReadEnded | PullSucceeded | PullFailed | HandshakeEnded
HandoffAction = SendLayers | StopRead | StartPull | StopPull | StartHandshake


class LeaseState(Enum):
    OFFERED = auto()
    SENDING = auto()
    STOPPING = auto()
    RELEASED = auto()


class LeaseEvent(Enum):
    READ_BEGAN = auto()
    READ_ENDED = auto()
    WITHDRAWN = auto()


TRANSITIONS = {
    (LeaseState.OFFERED, LeaseEvent.READ_BEGAN): LeaseState.SENDING,
    (LeaseState.OFFERED, LeaseEvent.WITHDRAWN): LeaseState.RELEASED,
    (LeaseState.SENDING, LeaseEvent.READ_ENDED): LeaseState.RELEASED,
    (
        LeaseState.SENDING,
        LeaseEvent.WITHDRAWN,
    ): LeaseState.STOPPING,  # The read may still be using the blocks.
    (LeaseState.STOPPING, LeaseEvent.WITHDRAWN): LeaseState.STOPPING,
    (LeaseState.STOPPING, LeaseEvent.READ_ENDED): LeaseState.RELEASED,
}


@dataclass(slots=True, kw_only=True)
class Lease:
    """An offer's hold on its blocks, and how far their transfer has come."""

    offer: Offer
    router: int
    manifest: Manifest
    state: LeaseState = LeaseState.OFFERED
    read_id: int = 0
    cached_blocks: int = 0  # The consumer has so many of the sequence's first blocks.
    layers_stored: int = 0


class Producer:
    """The side of a hand-off that has the KV. It keeps a lease for each offer."""

    def __init__(self, address: Address, layout: KVLayout, cache: KVCacheManager) -> None:
        self.leases: dict[AttemptKey, Lease] = {}
        self._reads: dict[int, Lease] = {}
        self._address = address
        self._layout = layout
        self._cache = cache

    def offer(self, key: AttemptKey, router: int, table: BlockTable, tokens: int) -> Offer:
        offer = Offer(**key._asdict(), tokens=tokens, producer=self._address)
        manifest = self._cache.export_blocks(table, tokens)
        self.leases[key] = Lease(offer=offer, router=router, manifest=manifest)
        return offer

    def layers_stored(self, key: AttemptKey, layers: int) -> list[HandoffAction]:
        """Sends the layers that the engine has stored since the last call, if a read waits."""
        lease = self.leases.get(key)
        if lease is None:
            return []
        fresh = range(lease.layers_stored, layers)
        lease.layers_stored = layers
        return _send(lease, fresh)

    def begin_read(self, read_id: int, request: PullRequest) -> list[HandoffAction]:
        lease = self.leases.get(AttemptKey.of(request.offer))
        if lease is None or lease.offer != request.offer or lease.state is not LeaseState.OFFERED:
            return [StopRead(read_id, "the lease has ended")]
        if objection := self._layout.objection(request.layout):
            return [StopRead(read_id, objection)]
        self._advance(lease, LeaseEvent.READ_BEGAN)
        lease.read_id, lease.cached_blocks = read_id, request.cached_blocks
        self._reads[read_id] = lease
        return _send(lease, range(lease.layers_stored))

    def end_read(self, read_id: int) -> None:
        if lease := self._reads.pop(read_id, None):  # A refused read has no lease.
            self._advance(lease, LeaseEvent.READ_ENDED)

    def withdraw(self, key: AttemptKey) -> list[HandoffAction]:
        lease = self.leases.get(key)
        if lease is None:
            return []
        was_sending = lease.state is LeaseState.SENDING
        self._advance(lease, LeaseEvent.WITHDRAWN)
        return [StopRead(lease.read_id, "the request was cancelled")] if was_sending else []

    def _advance(self, lease: Lease, event: LeaseEvent) -> None:
        lease.state = TRANSITIONS[lease.state, event]
        if lease.state is LeaseState.RELEASED:
            del self.leases[AttemptKey.of(lease.offer)]
            self._cache.release(lease.manifest)


def _send(lease: Lease, layers: range) -> list[HandoffAction]:
    if lease.state is LeaseState.SENDING and layers:
        return [SendLayers(lease.read_id, layers, lease.manifest.without(lease.cached_blocks))]
    return []


class Consumer:
    """The side of a hand-off that wants the KV. It holds the blocks that each pull is writing."""

    def __init__(self, cache: KVCacheManager) -> None:
        self.pulls: dict[AttemptKey, Manifest] = {}
        self.proven_producers: set[str] = set()
        self._cache = cache

    def note(self, handshake: Handshake) -> None:
        if handshake.failure:
            self.proven_producers.discard(handshake.producer_id)
        else:
            self.proven_producers.add(handshake.producer_id)

    def start(self, offer: Offer, table: BlockTable) -> list[HandoffAction]:
        manifest = self.pulls[AttemptKey.of(offer)] = self._cache.import_blocks(table, offer.tokens)
        return [StartPull(offer, manifest)]

    def stop(self, key: AttemptKey) -> list[HandoffAction]:
        return [StopPull(key)] if key in self.pulls else []

    def end(self, key: AttemptKey) -> Manifest:
        """Releases a pull that will write no more, and returns its manifest."""
        manifest = self.pulls.pop(key)
        self._cache.release(manifest)
        return manifest
