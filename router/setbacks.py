"""What has gone wrong in the cluster: a count for the operator, and the errors for callers."""

from collections import Counter, deque
from dataclasses import dataclass, field

from hotstage.router.blame import MAX_DROPS
from hotstage.router.request import ApiError

LOSSES_KEPT = 16


@dataclass(frozen=True, slots=True)
class Loss:
    worker: str
    requests: int
    recompute_s: float  # Predicted, for the KV of them all.


@dataclass(slots=True)
class Setbacks:
    workers_lost: int = 0
    fallbacks: int = 0  # Transfers that took a slower way than they should have.
    latest_losses: deque[Loss] = field(default_factory=lambda: deque(maxlen=LOSSES_KEPT))
    restarts: Counter[str] = field(default_factory=Counter)  # By cause: lost, dropped or drained.

    def note(self, loss: Loss) -> None:
        self.workers_lost += 1
        self.latest_losses.append(loss)


def unavailable(cause: str) -> ApiError:
    return ApiError(f"{cause}. Try again when /health answers 200.", status=503, code="unavailable")


def dropped_too_often(reason: str) -> ApiError:
    message = f"The request failed {MAX_DROPS} times. The last time, {reason}."
    return ApiError(message, status=503, code="unavailable")


def kills_workers() -> ApiError:
    error = ApiError(
        "Each worker that ran this request stopped. Do not send it again; report it as a bug.",
        status=500,
        code="request_kills_workers",
    )
    error.headers["x-should-retry"] = "false"  # OpenAI's clients obey it.
    return error
