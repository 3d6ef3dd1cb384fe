"""Introduces each new worker to the others, and keeps track of which pairs can move KV.

    router ── Meet(peer) ─────▶ newcomer    which proves a hand-off from that peer
    router ── Meet(newcomer) ─▶ each peer   which proves one from the newcomer
    router ◀─ Meeting ───────── both        it passed, or why it did not

The newcomer gets requests once all have answered. A peer that is lost meanwhile is not waited for.
"""

from dataclasses import dataclass, field

from hotstage.protos.worker_pb2 import Command, Meeting
from hotstage.router.control.outbox import Outbox
from hotstage.router.scheduling.ledger import WorkerRecord

MEETING_LIMIT_S = 120.0  # Then the newcomer serves, and its unproven pairs stay unused for now.
RETRY_INTERVAL_S = 10.0  # For a pair that could not reach each other.


@dataclass(slots=True)
class _Newcomer:
    worker: WorkerRecord
    serves_by: float
    awaited: set[tuple[str, str]] = field(default_factory=set)  # The ids of receiver and producer.


class Meetings:
    def __init__(self, loaded: dict[str, WorkerRecord], outbox: Outbox) -> None:
        """`loaded` has the newcomers as well as the workers that serve."""
        self._loaded = loaded
        self._outbox = outbox
        self._newcomers: dict[str, _Newcomer] = {}
        self._retry_at = 0.0

    def introduce(self, worker: WorkerRecord, now: float) -> None:
        newcomer = self._newcomers[worker.identity.id] = _Newcomer(worker, now + MEETING_LIMIT_S)
        for peer in self._loaded.values():
            if peer is worker or peer.identity.kv_layout != worker.identity.kv_layout:
                continue
            for receiver, producer in ((worker, peer), (peer, worker)):
                if not receiver.can_pull_from(producer):
                    newcomer.awaited.add((receiver.identity.id, producer.identity.id))
                    self._ask(receiver, producer)

    def note(self, receiver: WorkerRecord, meeting: Meeting) -> None:
        receiver_id, producer_id = pair = receiver.identity.id, meeting.producer_id
        for worker_id in pair:
            if newcomer := self._newcomers.get(worker_id):
                newcomer.awaited.discard(pair)
        earlier = receiver.failed_meetings.pop(producer_id, None)
        if not meeting.failure:
            receiver.proven_producers.add(producer_id)
            return
        # A proven pair's connection ends when the producer dies, and that is reported as a loss.
        was_parted = producer_id in receiver.proven_producers and not meeting.is_final
        receiver.proven_producers.discard(producer_id)
        if producer_id in self._loaded:
            receiver.failed_meetings[producer_id] = meeting
            if meeting != earlier and not was_parted:
                self._outbox.warn(
                    f"{receiver_id} takes no KV from {producer_id}: {explain(meeting)}"
                )

    def forget(self, lost_id: str) -> None:
        self._newcomers.pop(lost_id, None)
        for newcomer in self._newcomers.values():
            newcomer.awaited = {pair for pair in newcomer.awaited if lost_id not in pair}
        for worker in self._loaded.values():
            worker.proven_producers.discard(lost_id)
            worker.failed_meetings.pop(lost_id, None)

    def retry(self, now: float) -> None:
        if now < self._retry_at:
            return
        self._retry_at = now + RETRY_INTERVAL_S
        for receiver in self._loaded.values():
            for producer_id, meeting in receiver.failed_meetings.items():
                if not meeting.is_final:
                    self._ask(receiver, self._loaded[producer_id])

    def take_ready(self, now: float) -> list[WorkerRecord]:
        """The newcomers that may serve from now on."""
        ready = [
            newcomer.worker
            for newcomer in self._newcomers.values()
            if not newcomer.awaited or now >= newcomer.serves_by
        ]
        for worker in ready:
            del self._newcomers[worker.identity.id]
        return ready

    def _ask(self, receiver: WorkerRecord, producer: WorkerRecord) -> None:
        self._outbox.send(receiver, Command(meet=producer.identity.kv_address))


def explain(meeting: Meeting) -> str:
    """The cause of a failed meeting, and its cure. A final failure names its own."""
    if meeting.is_final:
        return meeting.failure
    return (
        f"{meeting.failure}. Let the workers' hosts reach each other on every port; "
        f"they try again every {RETRY_INTERVAL_S:g} s."
    )
