"""The flags of `hotstage sweep`."""

from dataclasses import dataclass, field
from pathlib import Path

from hotstage.config.policy.types import INTERACTIVE
from hotstage.tools.sweep.result import Axis


@dataclass(frozen=True, slots=True, kw_only=True)
class SweepOptions:
    urls: list[str]
    out: Path
    axis: Axis
    loads: list[float]
    seconds: float | None = None
    quick: bool = False
    config: Path | None = None
    route: str = INTERACTIVE
    model: str | None = None
    mix: str | None = None
    prompts: Path | None = None
    trace: Path | None = None
    scale_lengths: float = 1.0
    backlog: int = 0
    backlog_fields: dict[str, object] = field(default_factory=dict)
    price: float | None = None
    baseline: Path | None = None
