"""A fleet to simulate, and the traffic that it must serve."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

from hotstage.load.calls import Call
from hotstage.load.mixes import SUMMARIES
from hotstage.load.traces import span_s
from hotstage.plan.profile import Profile, WorkerKind
from hotstage.policy.types import Policy, Slo

Layout = Literal["adaptive", "split", "colocated", "siloed"]

# What a layout's pools are for. Siloed is two colocated clusters, one of them for `batch`.
POOL_NAMES: dict[Layout, tuple[str, ...]] = {
    "colocated": ("mixed", "mixed"),
    "siloed": ("interactive", "batch"),
    "split": ("prefill", "decode"),
    "adaptive": ("prefill", "decode"),
}


@dataclass(frozen=True, slots=True)
class Pool:
    workers: int
    tensor_parallel: int
    min_workers: int | None = None  # If it autoscales. It starts with `workers`, its most.

    @property
    def gpus(self) -> int:
        return self.workers * self.tensor_parallel

    @property
    def size(self) -> str:
        return f"{self.min_workers} to {self.workers}" if self.min_workers else str(self.workers)


@dataclass(frozen=True, slots=True)
class Fleet:
    layout: Layout
    pools: tuple[Pool, ...]

    @property
    def gpus(self) -> int:
        return sum(pool.gpus for pool in self.pools)

    def __str__(self) -> str:
        named = zip(POOL_NAMES[self.layout], self.pools, strict=False)
        parts = (f"{p.size} {name} x{p.tensor_parallel}" for name, p in named if p.workers)
        return " + ".join(parts)


@dataclass(frozen=True, kw_only=True)
class Demand:
    calls: list[Call]
    backlog: list[Call]  # Batch work that waits from the start, and must be done by the end.
    seconds: float

    @classmethod
    def of(cls, calls: list[Call], backlog: int) -> Self:
        documents = list(itertools.islice(itertools.cycle(SUMMARIES.sample()), backlog))
        return cls(calls=calls, backlog=documents, seconds=max(span_s(calls), 1.0))


@dataclass(frozen=True, kw_only=True)
class Setup:
    """All that stays the same from fleet to fleet."""

    profile: Profile
    policy: Policy

    @cached_property
    def targets(self) -> dict[str, Slo]:
        return {route.name: route.slo for route in self.policy.all_routes()}

    def kind(self, tensor_parallel: int) -> WorkerKind:
        return next(k for k in self.profile.workers if k.tensor_parallel == tensor_parallel)
