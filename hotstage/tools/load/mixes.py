"""The built-in loads."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from hotstage.slo.step_time import StepCosts
from hotstage.tools.load.calls import Call


@dataclass(frozen=True, slots=True, kw_only=True)
class Mix:
    """A kind of load: the distributions of its prompt and output lengths."""

    prompt_tokens: Callable[[random.Random], int]
    output_tokens: Callable[[random.Random], int]
    sends_max_tokens: bool = True

    def calls(self, rate: float, seconds: float, seed: int) -> list[Call]:
        """Exactly `rate * seconds` calls, at the random times of a Poisson process."""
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

    def sample(self) -> list[Call]:
        return self.calls(rate=1, seconds=2000, seed=0)

    def capacity(self, costs: StepCosts, workers: int) -> float:
        """Requests a second that would keep the workers computing, if steps had no fixed cost."""
        calls = self.sample()
        work_s = sum(prompt_work_s(call, costs) + answer_work_s(call, costs) for call in calls)
        return workers * len(calls) / work_s


def prompt_work_s(call: Call, costs: StepCosts) -> float:
    return costs.chunk_s(0, call.prompt_tokens)


def answer_work_s(call: Call, costs: StepCosts) -> float:
    return call.output_tokens * costs.decode_s(call.prompt_tokens + call.output_tokens // 2)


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
SUMMARIES = Mix(  # Batch work.
    prompt_tokens=lambda rng: rng.randint(500, 1000), output_tokens=lambda rng: rng.randint(32, 96)
)
MIXES = {"chat": CHAT, "documents": DOCUMENTS, "heavy-tailed": HEAVY_TAILED}
