"""Open-loop traffic, what its callers saw, and its replay in a `SimCluster`."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from hotstage.core.step_time import StepCosts
from hotstage.policy.types import INTERACTIVE, Slo
from hotstage.protos.worker_pb2 import Sampling
from hotstage.sim.cluster import SimCluster
from hotstage.sim.scripted import HollowEngine

UNSTATED_MAX_TOKENS = 4096


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    at_s: float
    prompt_tokens: int
    output_tokens: int
    sends_max_tokens: bool
    route: str = INTERACTIVE
    tenant: str = "anonymous"


@dataclass(frozen=True, slots=True)
class Reply:
    call: Call
    token_times: list[float]  # On the clock of `at_s`. Empty if it was refused.

    def is_good(self, slo: Slo) -> bool:
        call, times = self.call, self.token_times
        return (
            len(times) == call.output_tokens
            and times[0] - call.at_s <= slo.first_token_s(call.prompt_tokens)
            and times[-1] - times[0] <= slo.tpot_s * max(len(times) - 1, 1)
            and all(later - earlier <= slo.max_gap_s for earlier, later in pairwise(times))
            and times[-1] - call.at_s <= slo.completion_s
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Mix:
    """How long prompts and answers are."""

    prompt_tokens: Callable[[random.Random], int]
    output_tokens: Callable[[random.Random], int]
    sends_max_tokens: bool = True

    def calls(self, rate: float, seconds: float, seed: int) -> list[Call]:
        """Poisson arrivals, given their number."""
        rng = random.Random(seed)
        return [
            Call(
                at_s=at_s,
                prompt_tokens=self.prompt_tokens(rng),
                output_tokens=self.output_tokens(rng),
                sends_max_tokens=self.sends_max_tokens,
            )
            for at_s in sorted(rng.uniform(0, seconds) for _ in range(round(rate * seconds)))
        ]

    def capacity(self, costs: StepCosts, workers: int) -> float:
        """Requests a second that would keep the workers computing, if steps had no fixed cost."""
        calls = self.calls(rate=1, seconds=2000, seed=0)
        return workers * len(calls) / sum(_work_s(call, costs) for call in calls)


def _work_s(call: Call, costs: StepCosts) -> float:
    mean_context = call.prompt_tokens + call.output_tokens // 2
    return costs.chunk_s(0, call.prompt_tokens) + call.output_tokens * costs.decode_s(mean_context)


def _long_tail(median: int, most: int) -> Callable[[random.Random], int]:
    return lambda rng: min(2 + round(median * rng.lognormvariate(0, 1)), most)


CHAT = Mix(
    prompt_tokens=lambda rng: rng.randint(40, 160), output_tokens=lambda rng: rng.randint(32, 96)
)
DOCUMENTS = Mix(
    prompt_tokens=lambda rng: rng.randint(200, 500), output_tokens=lambda rng: rng.randint(8, 24)
)
HEAVY_TAILED = Mix(
    prompt_tokens=_long_tail(median=60, most=1500),
    output_tokens=_long_tail(median=30, most=400),
    sends_max_tokens=False,
)


def simulate(cluster: SimCluster, calls: list[Call]) -> list[Reply]:
    """The cluster's engines must be hollow."""
    began_at = cluster.clock.now
    callers = {}
    for index, call in sorted(enumerate(calls), key=lambda pair: pair[1].at_s):
        cluster.run_for(began_at + call.at_s - cluster.clock.now)
        callers[index] = cluster.submit(
            [1] * call.prompt_tokens,
            max_tokens=call.output_tokens if call.sends_max_tokens else UNSTATED_MAX_TOKENS,
            route=call.route,
            tenant=call.tenant,
            stop_ids=(HollowEngine.eos_id,),
            sampling=Sampling(seed=call.prompt_tokens + call.output_tokens),
        )
    cluster.run_until_idle()
    cluster.assert_no_leaks()
    return [
        Reply(call, [time - began_at for time in callers[index].times])
        for index, call in enumerate(calls)
    ]
