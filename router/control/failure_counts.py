"""What has gone wrong in the cluster, counted for the operator."""

from collections import Counter, deque
from dataclasses import dataclass, field

LOSSES_KEPT = 16


@dataclass(frozen=True, slots=True)
class Loss:
    worker: str
    requests: int
    recompute_s: float  # The predicted time to compute those requests' KV again.


@dataclass(slots=True)
class FailureCounts:
    workers_lost: int = 0
    fallbacks: int = 0  # Transfers that fell back to a slower transport.
    latest_losses: deque[Loss] = field(default_factory=lambda: deque(maxlen=LOSSES_KEPT))
    restarts: Counter[str] = field(default_factory=Counter)  # By cause: lost, dropped or drained.

    def note(self, loss: Loss) -> None:
        self.workers_lost += 1
        self.latest_losses.append(loss)
