"""The router's own record of its workers, and of what it has placed on each.

Reports lag behind placements, so forecasts rest on this. A request counts against its decode
worker from the moment that it is placed, while its prompt is still being computed.
"""

import itertools
import statistics
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from hotstage.protos.worker_pb2 import Activity, Commit, Identity, Load, Meeting
from hotstage.router.scheduling.prefix_index import CacheGuess
from hotstage.slo.step_time import StepCosts

RECENT_TICKS = 10
COPY_SAMPLES = 15
COPY_MEMORY_S = 60.0  # After that a link that was found slow is tried again.


class Group(NamedTuple):
    """Requests that a forecast need not tell apart."""

    traffic_class: str
    tenant: str | None  # None pools the tenants that have only one request open.
    weight: float
    ttft_s: float
    tpot_budget_s: float


@dataclass(slots=True)
class Amount:
    requests: float = 0
    tokens: float = 0  # To compute.
    pairs: float = 0  # Of prompts' tokens, to attend.
    context: float = 0  # Tokens of KV to read. An answer counts as it will be halfway through.

    def add(self, other: "Amount", times: float) -> None:
        self.requests += times * other.requests
        self.tokens += times * other.tokens
        self.pairs += times * other.pairs
        self.context += times * other.context

    def prompts_s(self, costs: StepCosts) -> float:
        """The work, if these are prompts."""
        sampling_s = self.requests * costs.sample_s
        return self.tokens * costs.token_s + self.pairs * costs.pair_s + sampling_s

    def each_step_s(self, costs: StepCosts) -> float:
        """What they add to every step, if these are answers."""
        return self.requests * costs.decode_s(0) + self.context * costs.context_s

    def answers_s(self, costs: StepCosts) -> float:
        return self.each_step_s(costs) * self.tokens / self.requests if self.requests else 0.0


class Tally:
    def __init__(self) -> None:
        self.groups: dict[Group, Amount] = {}
        self.of_other_routers: dict[str, dict[Group, Amount]] = {}  # As they last said.
        self._claims: dict[str, tuple[Group, Amount]] = {}

    def __len__(self) -> int:
        return len(self._claims)

    def everyones(self) -> Iterable[tuple[Group, Amount]]:
        if not self.of_other_routers:
            return self.groups.items()
        tallies = self.groups, *self.of_other_routers.values()
        return itertools.chain.from_iterable(groups.items() for groups in tallies)

    def of_class(self, traffic_class: str) -> Amount:
        total = Amount()
        for group, amount in self.groups.items():
            if group.traffic_class == traffic_class:
                total.add(amount, 1)
        return total

    def put(self, request_id: str, group: Group, amount: Amount) -> None:
        self.drop(request_id)
        self._claims[request_id] = group, amount
        self.groups.setdefault(group, Amount()).add(amount, 1)

    def drop(self, request_id: str) -> None:
        if claim := self._claims.pop(request_id, None):
            group, amount = claim
            self.groups[group].add(amount, -1)
            if self.groups[group].requests == 0:
                del self.groups[group]


@dataclass(slots=True)
class Source:
    """The hand-offs from one producer to one receiver, since they last changed transport."""

    transport: str
    transfers: int = 0
    size_bytes: int = 0
    moving_s: float = 0.0


@dataclass(slots=True, eq=False)
class WorkerRecord:
    identity: Identity
    load: Load  # As last reported.
    costs: StepCosts
    activity: Activity = field(default_factory=Activity)
    prompts: Tally = field(default_factory=Tally)
    decodes: Tally = field(default_factory=Tally)
    cache: CacheGuess = field(default_factory=CacheGuess)
    sources: dict[str, Source] = field(default_factory=dict)  # By the producer's id.
    proven_producers: set[str] = field(default_factory=set)  # A trial hand-off from each passed.
    failed_meetings: dict[str, Meeting] = field(default_factory=dict)  # By the producer's id.
    history: deque[tuple[float, Activity]] = field(
        default_factory=lambda: deque(maxlen=RECENT_TICKS)
    )
    _copies: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=COPY_SAMPLES))

    def note_time(self, now: float) -> None:
        self.history.append((now, self.activity))

    def can_pull_from(self, producer: "WorkerRecord") -> bool:
        return producer.identity.id in self.proven_producers

    def note_source(self, producer_id: str, commit: Commit) -> None:
        source = self.sources.get(producer_id)
        if source is None or source.transport != commit.transport:
            source = self.sources[producer_id] = Source(commit.transport)
        source.transfers += 1
        source.size_bytes += commit.size_bytes
        source.moving_s += commit.moving_s

    def note_copy(self, tokens: int, seconds: float, now: float) -> None:
        self._copies.append((now, seconds / tokens))

    def copy_s(self, tokens: int, now: float) -> float:
        """How long after the first token a hand-off to this worker is still copying."""
        rates = [rate for at, rate in self._copies if at > now - COPY_MEMORY_S]
        # A new pair's first copy is slow, and says little.
        return tokens * statistics.median_low(rates) if len(rates) >= 3 else 0.0
