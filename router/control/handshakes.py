"""Has each new worker shake hands with the others, and keeps track of which pairs can move KV.

    router ── handshake(peer) ─────▶ newcomer    which tries a hand-off from that peer
    router ── handshake(newcomer) ─▶ each peer   which tries one from the newcomer
    router ◀─ Handshake ──────────── both        it passed, or why it did not

The newcomer gets requests once all have answered. A peer that is lost meanwhile is not waited for.
"""

from dataclasses import dataclass, field

from hotstage.protos.worker_pb2 import Command, Handshake
from hotstage.router.control.outbox import Outbox
from hotstage.router.scheduling.ledger import WorkerRecord

HANDSHAKE_TIMEOUT_S = 120.0  # Then the newcomer serves, and its unproven pairs stay unused for now.
RETRY_INTERVAL_S = 10.0  # For two workers that could not reach each other.


@dataclass(slots=True)
class _Newcomer:
    worker: WorkerRecord
    serves_by: float
    awaited: set[tuple[str, str]] = field(default_factory=set)  # The ids of consumer and producer.


class Handshakes:
    def __init__(self, loaded: dict[str, WorkerRecord], outbox: Outbox) -> None:
        """`loaded` has the newcomers as well as the workers that serve."""
        self._loaded = loaded
        self._outbox = outbox
        self._newcomers: dict[str, _Newcomer] = {}
        self._retry_at = 0.0

    def introduce(self, worker: WorkerRecord, now: float) -> None:
        newcomer = _Newcomer(worker, now + HANDSHAKE_TIMEOUT_S)
        self._newcomers[worker.identity.id] = newcomer
        for peer in self._loaded.values():
            if peer is worker or peer.identity.kv_layout != worker.identity.kv_layout:
                continue
            for consumer, producer in ((worker, peer), (peer, worker)):
                if not consumer.can_pull_from(producer):
                    newcomer.awaited.add((consumer.identity.id, producer.identity.id))
                    self._ask(consumer, producer)

    def note(self, consumer: WorkerRecord, handshake: Handshake) -> None:
        consumer_id, producer_id = pair = consumer.identity.id, handshake.producer_id
        for worker_id in pair:
            if newcomer := self._newcomers.get(worker_id):
                newcomer.awaited.discard(pair)
        earlier = consumer.failed_handshakes.pop(producer_id, None)
        if not handshake.failure:
            consumer.proven_producers.add(producer_id)
            return
        # A proven pair's connection ends when the producer dies, and that is reported as a loss.
        was_parted = producer_id in consumer.proven_producers and not handshake.is_final
        consumer.proven_producers.discard(producer_id)
        if producer_id in self._loaded:
            consumer.failed_handshakes[producer_id] = handshake
            if handshake != earlier and not was_parted:
                self._outbox.warn(
                    f"{consumer_id} takes no KV from {producer_id}: {explain(handshake)}"
                )

    def forget(self, lost_id: str) -> None:
        self._newcomers.pop(lost_id, None)
        for newcomer in self._newcomers.values():
            newcomer.awaited = {pair for pair in newcomer.awaited if lost_id not in pair}
        for worker in self._loaded.values():
            worker.proven_producers.discard(lost_id)
            worker.failed_handshakes.pop(lost_id, None)

    def retry(self, now: float) -> None:
        if now < self._retry_at:
            return
        self._retry_at = now + RETRY_INTERVAL_S
        for consumer in self._loaded.values():
            for producer_id, handshake in consumer.failed_handshakes.items():
                if not handshake.is_final:
                    self._ask(consumer, self._loaded[producer_id])

    def take_ready(self, now: float) -> list[WorkerRecord]:
        """Returns the newcomers that may serve from now on, and stops waiting for them."""
        ready = [
            newcomer.worker
            for newcomer in self._newcomers.values()
            if not newcomer.awaited or now >= newcomer.serves_by
        ]
        for worker in ready:
            del self._newcomers[worker.identity.id]
        return ready

    def _ask(self, consumer: WorkerRecord, producer: WorkerRecord) -> None:
        self._outbox.send(consumer, Command(handshake=producer.identity.kv_address))


def explain(handshake: Handshake) -> str:
    """Returns why a handshake failed, and the cure. A final failure names its own cure."""
    if handshake.is_final:
        return handshake.failure
    return (
        f"{handshake.failure}. Let the workers' hosts reach each other on every port; "
        f"they try again every {RETRY_INTERVAL_S:g} s."
    )
