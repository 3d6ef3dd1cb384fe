"""What a plan found. This is the format of plan.json."""

import statistics
from dataclasses import dataclass, field
from typing import Literal, Self

from hotstage.config.policy.types import BATCH
from hotstage.tools.load.figures import cost_per_million, percentile
from hotstage.tools.plan.fleet import Demand, FleetPool, Layout, Setup
from hotstage.tools.plan.profile import Profile
from hotstage.tools.plan.search import Found


@dataclass(frozen=True, slots=True, kw_only=True)
class Answer:
    """One layout's fleet. Latencies are of served requests, and of `batch` only if it is alone."""

    layout: Layout
    fleet: str
    pools: list[FleetPool]
    gpus: int
    mean_gpus: float  # Fewer than `gpus` if the fleet autoscales.
    shortfall: str  # Empty if it meets the targets.
    good_share: float  # Of all requests, those that are too long included.
    refused: int
    goodput_per_gpu: float  # Good requests a second, the backlog's included.
    ttft_p95_s: float | None
    tpot_p95_s: float | None
    max_gap_p95_s: float | None
    backlog_done: int
    preemptions: int
    gpu_hours_per_million_tokens: float | None  # Prompts and answers.
    cost_per_million_tokens: float | None

    @classmethod
    def of(cls, found: Found, demand: Demand, setup: Setup, price: float | None) -> Self:
        fleet, outcome = found.fleet, found.outcome
        good = sum(reply.is_good(setup.targets[reply.call.route]) for reply in outcome.replies)
        served = [reply for reply in outcome.replies if reply.is_served]
        timed = [reply for reply in served if reply.call.route != BATCH] or served
        calls = [reply.call for reply in served] + demand.backlog[: outcome.backlog_done]
        tokens_per_s = sum(c.prompt_tokens + c.output_tokens for c in calls) / demand.seconds
        gpus = statistics.fmean(outcome.gpus_each_second or [fleet.gpus])
        return cls(
            layout=fleet.layout,
            fleet=str(fleet),
            pools=list(fleet.pools),
            gpus=fleet.gpus,
            mean_gpus=gpus,
            shortfall=outcome.shortfall,
            good_share=good / (len(outcome.replies) + demand.too_long),
            refused=sum(reply.ending == "refused" for reply in outcome.replies),
            goodput_per_gpu=(good + outcome.backlog_done) / demand.seconds / gpus,
            ttft_p95_s=percentile([reply.ttft_s for reply in timed], 95),
            tpot_p95_s=percentile([reply.tpot_s for reply in timed], 95),
            max_gap_p95_s=percentile([reply.max_gap_s for reply in timed], 95),
            backlog_done=outcome.backlog_done,
            preemptions=outcome.preemptions,
            gpu_hours_per_million_tokens=cost_per_million(gpus, tokens_per_s),
            cost_per_million_tokens=cost_per_million(price and price * gpus, tokens_per_s),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class TriedFleet:
    layout: Layout
    fleet: str
    gpus: int
    requests: int
    backlog: int
    shortfall: str


@dataclass(frozen=True, slots=True, kw_only=True)
class PlanResult:
    version: Literal[1]
    profile: Profile
    trace: str
    requests: int
    max_context: int | None = None
    too_long: int = 0  # Requests that the server would answer with 400.
    cut_short: int = 0  # Answers that would end at the context.
    backlog: int
    seconds: float
    targets: dict[str, dict[str, float]]  # By route.
    are_targets_loosened: bool  # With no policy file, the built-in ones may be.
    unused_keys: dict[str, str] = field(default_factory=dict)  # Policy keys, with the reasons.
    answers: list[Answer]  # The fewest GPUs first.
    without_answer: list[Layout]
    attempts: list[TriedFleet]  # Empty unless it searched.
