"""What a worker asks of its engine, and what it gets back."""

from dataclasses import dataclass

from hotstage.protos.worker_pb2 import Sampling

# An engine sets memory aside for a step of this size, whatever the policy says.
MAX_STEP_TOKENS = 8192
MAX_STEP_SAMPLES = 1024


@dataclass(slots=True, kw_only=True)
class Span:
    """Consecutive tokens of one sequence: a chunk of a prompt, or the one token of a decode."""

    start: int
    token_ids: list[int]
    blocks: list[int]  # The sequence's block table. It may grow, but never changes otherwise.
    sampling: Sampling | None  # None if the token that follows is known already.
    # A step is planned while the one before it runs, so a decode's token may not exist yet.
    # `token_ids` is then empty, and this is the index of that token among that step's samples.
    pending_sample: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    spans: list[Span]
    # Report progress after every so many layers, as a hand-off waits for them. 0 is never.
    layers_per_report: int = 0


@dataclass(slots=True)
class Sample:
    token_id: int
    logprob: float | None = None
    top_ids: tuple[int, ...] = ()
    top_logprobs: tuple[float, ...] = ()
