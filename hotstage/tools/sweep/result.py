"""What a sweep found. This is the format of sweep.json, which later sweeps read."""

from dataclasses import dataclass
from typing import Literal

Axis = Literal["concurrency", "rate"]
Cause = Literal["queueing", "step time", "KV memory", "errors"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Point:
    """The figures for one load. Latencies are of the served requests, or None with none."""

    load: float
    requests: int
    refused: int
    failed: int
    cut_off: int
    good_share: float | None
    missed: dict[str, int]  # Requests, by target.
    requests_per_s: float
    goodput_per_s: float
    output_tokens_per_s: float
    tokens_per_s: float  # Prompts too.
    backlog_tokens_per_s: float
    ttft_p50_s: float | None
    ttft_p95_s: float | None
    ttft_p99_s: float | None
    ttft_target_s: float | None = None  # For the p95, with what these prompts' length adds.
    tpot_p50_s: float | None
    tpot_p95_s: float | None
    max_gap_p95_s: float | None
    completion_p50_s: float | None
    completion_p95_s: float | None
    too_few_samples: list[str]  # The names of the percentiles that lack samples.
    worst_gap_s: float | None
    slowdown: float | None
    resident: float  # Requests open, on average.
    resident_by_littles_law: float
    peak_kv_share: float | None  # Of the fullest worker. Only Hotstage reports it.
    preemptions: int | None
    cost_per_million_tokens: float | None
    cost_per_million_output_tokens: float | None
    generator_delay_s: float
    error: str  # The commonest error.


@dataclass(frozen=True, slots=True, kw_only=True)
class Verdict:
    """What a curve shows about the server. Each number is a load."""

    knee: float | None  # None while throughput still rises.
    highest_good: float | None  # It meets the targets, and none before it misses them.
    recommended: float | None
    broke_at: float | None
    broke_first: Cause | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Curve:
    url: str
    model: str
    decoders: int | None  # Workers that answers are spread over.
    points: list[Point]
    verdict: Verdict

    def at(self, load: float | None) -> Point | None:
        return next((point for point in self.points if point.load == load), None)


@dataclass(frozen=True, slots=True, kw_only=True)
class Method:
    """How a sweep was made. Two can be compared only if their methods are equal."""

    axis: Axis
    workload: str
    backlog: int
    route: str
    targets: dict[str, float]


@dataclass(frozen=True, slots=True, kw_only=True)
class SweepResult:
    version: Literal[1]
    method: Method
    seconds: float  # Measured at each point.
    curves: list[Curve]
