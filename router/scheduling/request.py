"""A request once it is valid and tokenized, whichever front end it came through."""

from dataclasses import dataclass
from typing import Protocol

from hotstage.config.policy.types import Route
from hotstage.protos.worker_pb2 import LogitsRules, Sampling


class TextStream(Protocol):
    """Turns one request's tokens into text."""

    stopped: bool  # A stop string has appeared.

    def push(self, token_id: int) -> str:
        """The text that this token makes certain."""

    def flush(self) -> str:
        """What was being held back, now that nothing follows."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    id: str
    arrived_at: float
    route: Route
    tenant: str
    prompt_ids: list[int]
    max_tokens: int
    stop_ids: tuple[int, ...]
    sampling: Sampling
    text: TextStream
    processors: LogitsRules | None = None
    prompt_logprobs: int | None = None  # How many alternatives to report for the prompt's tokens.
    cache_salt: str = ""  # It reuses only the KV of its tenant's requests with the same salt.
    traceparent: str = ""  # The caller's W3C trace context.
    # A call with several prompts or choices is a request for each.
    index: int = 0
    first_id: str = ""  # In all but the first, which is admitted for them all.
    family: str = ""  # The id of the first with this prompt, if they are to share its KV.

    @property
    def follows_a_sibling(self) -> bool:
        """Whether an earlier choice of its call computes its prompt."""
        return self.family not in ("", self.id)
