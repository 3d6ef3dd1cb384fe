"""The router's own record of its workers, and of what it has placed on each."""

from dataclasses import dataclass, field

from hotstage.protos.worker_pb2 import Identity, Load


@dataclass(slots=True, eq=False)
class WorkerRecord:
    identity: Identity
    load: Load  # As last reported. For people only: it lags behind what has been placed.
    placed: dict[str, int] = field(default_factory=dict)  # Tokens when placed, by request id.
    placed_tokens: int = 0

    def place(self, request_id: str, tokens: int) -> None:
        self.placed[request_id] = tokens
        self.placed_tokens += tokens

    def unplace(self, request_id: str) -> None:
        self.placed_tokens -= self.placed.pop(request_id, 0)


def best_for_prefill(workers: list[WorkerRecord]) -> WorkerRecord:
    """A prompt waits for the tokens ahead of it."""
    return min(workers, key=lambda worker: worker.placed_tokens)


def best_for_decode(workers: list[WorkerRecord]) -> WorkerRecord:
    """A step's time grows with its sequences first, and with their contexts second."""
    return min(workers, key=lambda worker: (len(worker.placed), worker.placed_tokens))
