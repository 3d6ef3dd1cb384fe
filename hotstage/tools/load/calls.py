"""One request of a load, and what its caller saw."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from hotstage.config.policy.types import INTERACTIVE, Slo

Ending = Literal["finished", "refused", "failed", "cut off"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    """One request to send: when it is due, its lengths, and whose it is."""

    at_s: float
    prompt_tokens: int
    output_tokens: int
    sends_max_tokens: bool = True
    route: str = INTERACTIVE
    tenant: str = "anonymous"
    messages: tuple[dict[str, str], ...] = ()  # With none, a prompt of the length is made up.
    # A made-up prompt starts with these parts. Parts with the same id have the same tokens.
    part_ids: tuple[int, ...] = ()
    part_tokens: int = 0


@dataclass(slots=True, kw_only=True)
class Reply:
    """What the caller saw. Latency counts from when the call was due, not when it was sent."""

    call: Call
    token_times: list[float]  # A server may send several tokens at a time.
    prompt_tokens: int
    output_tokens: int
    ended_at_s: float
    ending: Ending  # A reply is cut off if the measurement ends first.
    error: str = ""

    @property
    def ttft_s(self) -> float:
        return (self.token_times[0] if self.token_times else self.ended_at_s) - self.call.at_s

    @property
    def tpot_s(self) -> float:
        times = self.token_times
        return (times[-1] - times[0]) / max(self.output_tokens - 1, 1) if times else 0.0

    @property
    def max_gap_s(self) -> float:
        gaps = (
            later - earlier for earlier, later in pairwise([*self.token_times, self.ended_at_s])
        )
        return max(gaps, default=0.0)

    @property
    def completion_s(self) -> float:
        return self.ended_at_s - self.call.at_s

    @property
    def is_served(self) -> bool:
        return self.ending in ("finished", "cut off")

    def missed(self, slo: Slo) -> list[str]:
        """The targets that this reply has missed so far, or else why it was not served."""
        if not self.is_served:
            return [self.ending]
        never_began = not self.token_times
        exceeded = {
            "ttft": never_began or self.ttft_s > slo.first_token_s(self.prompt_tokens),
            "tpot": self.tpot_s > slo.tpot_s,
            "max_gap": self.max_gap_s > slo.max_gap_s,
            "completion": self.completion_s > slo.completion_s,
        }
        return [target for target, is_exceeded in exceeded.items() if is_exceeded]

    def is_good(self, slo: Slo) -> bool:
        return not self.missed(slo)
