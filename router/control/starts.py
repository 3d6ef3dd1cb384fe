"""The workers that are starting, and how long requests wait for one of them when none serves."""

import math
from dataclasses import dataclass

from hotstage.protos.worker_pb2 import Identity

NO_WORKER = "No worker is running"
# How long a replacement may take to begin its start. Ray takes over 30 s to drop a frozen worker.
NO_WORKER_TIMEOUT_S = 60.0
START_LIMIT_S = 900.0  # For the whole outage. A large model is slow to load, tune and check.
MAX_FAILED_STARTS = 3


@dataclass(frozen=True, slots=True)
class StartingWorker:
    identity: Identity
    began_at: float


class Starts:
    def __init__(self) -> None:
        self.under_way: dict[str, StartingWorker] = {}  # By worker id.
        self._outage_began_at = math.inf
        self._last_loss_at = -math.inf  # When the last serving or starting worker was lost.
        self._failed_starts = 0

    @property
    def give_up_at(self) -> float:
        """The time until which requests wait, while no worker serves."""
        if self._failed_starts >= MAX_FAILED_STARTS:
            return -math.inf
        limit = self._outage_began_at + START_LIMIT_S
        return limit if self.under_way else min(limit, self._last_loss_at + NO_WORKER_TIMEOUT_S)

    @property
    def outage(self) -> str:
        """What to tell callers while no worker serves."""
        if self._failed_starts >= MAX_FAILED_STARTS:
            return f"{NO_WORKER}, and {self._failed_starts} in a row have failed to start"
        return f"{NO_WORKER}, and one is still starting" if self.under_way else NO_WORKER

    def begin(self, identity: Identity, now: float) -> None:
        self.under_way.setdefault(identity.id, StartingWorker(identity, now))
        self._outage_began_at = min(self._outage_began_at, now)  # A new router has seen no loss.

    def succeed(self, worker_id: str) -> None:
        del self.under_way[worker_id]

    def fail(self, worker_id: str, now: float) -> None:
        del self.under_way[worker_id]
        self._last_loss_at = now
        if not self.under_way:  # Workers that start side by side and all fail count once.
            self._failed_starts += 1

    def note_last_worker_lost(self, now: float) -> None:
        self._outage_began_at = self._last_loss_at = now
        self._failed_starts = 0
