"""The flags of `hotstage plan`."""

from dataclasses import dataclass
from pathlib import Path

from hotstage.config.policy.types import INTERACTIVE, Placement


@dataclass(frozen=True, slots=True, kw_only=True)
class PlanOptions:
    trace: Path
    profile: str
    out: Path
    model: str | None = None
    config: Path | None = None
    route: str = INTERACTIVE
    rate: float | None = None
    scale_lengths: float = 1.0
    busiest_s: float | None = None
    backlog: int = 0
    price: float | None = None
    placement: Placement | None = None
    prefill: int | None = None
    decode: int | None = None
    max_prefill: int | None = None
    max_decode: int | None = None
    tensor_parallel: tuple[int, ...] = ()  # For both roles, or for each.

    @property
    def names_a_fleet(self) -> bool:
        return self.prefill is not None or self.decode is not None
