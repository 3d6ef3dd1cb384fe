"""How long a step takes on one worker, learned from the steps that it runs.

A step's time is taken to be linear in what it computes. The coefficients are refitted from
recent steps and from the calibration, which covers shapes that traffic may lack.
On top of them one factor follows the machine's speed, within about a second.
"""

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotstage.step import Span, Step

SPEED_MEMORY_S = 1.0
SHAPE_MEMORY_S = 15.0
REFIT_EVERY_S = 0.25
CALIBRATION_WEIGHT = 4  # A calibration step weighs this much in the fit, and a step just run 1.
MAX_SURPRISE = math.log(2)  # One stall must not throw the model.
MAX_INFLUENCE = 0.3  # The most that one step's error counts in the machine's speed.
EFFICIENT_STEPS = 4  # A step this many times the shortest spends little on its fixed cost.


class Work(NamedTuple):
    """What a step computes, in the order of the costs below."""

    steps: float
    tokens: float
    samples: float
    context: float
    pairs: float

    @classmethod
    def of(cls, spans: Iterable[Span]) -> "Work":
        tokens = samples = context = 0
        pairs = 0.0
        for span in spans:
            length = len(span.token_ids) or 1
            tokens += length
            samples += len(span.scored_ids) + (span.sampling is not None)
            context += span.start
            if length > 1:
                pairs += attended_pairs(span.start, length)
        return cls(1, tokens, samples, context, pairs)

    @classmethod
    def of_step(cls, step: Step, draft_cost: float) -> "Work":
        """A step's work. The draft model's part counts as `draft_cost` times the model's."""
        own = cls.of(step.spans)
        if not step.draftings:
            return own
        steps = max(1, *(len(drafting.draft_spans) for drafting in step.draftings))
        spans = [span for one in step.draftings for span in (one.unread, *one.draft_spans[:-1])]
        drafted = cls.of(spans)._replace(steps=steps)
        return cls(*(mine + draft_cost * other for mine, other in zip(own, drafted, strict=True)))


def attended_pairs(start: int, tokens: int) -> float:
    return tokens * (start + tokens / 2)


@dataclass(frozen=True, slots=True)
class StepCosts:
    """The coefficients of the step-time model, in seconds."""

    step_s: float  # The fixed cost of any step: mostly reading the weights.
    token_s: float
    sample_s: float  # The output head and the sampler.
    context_s: float  # Reading one token's KV.
    pair_s: float  # One token of a prompt attending to another.
    spread: float = 0.1  # The relative error of a prediction, as a standard deviation.

    @property
    def shortest_s(self) -> float:
        return self.step_s + self.decode_s(0)

    @property
    def efficient_s(self) -> float:
        return EFFICIENT_STEPS * self.shortest_s

    @property
    def wasteful_s(self) -> float:
        """The length below which a step spends most of its time on its fixed cost."""
        return 2 * self.shortest_s

    def fill_s(self, responsive_s: float) -> float:
        """How long a step may be when no deadline decides. It is never below `efficient_s`."""
        return max(responsive_s, self.efficient_s)

    def total_s(self, work: Work) -> float:
        return (
            work.steps * self.step_s
            + work.tokens * self.token_s
            + work.samples * self.sample_s
            + work.context * self.context_s
            + work.pairs * self.pair_s
        )

    def decode_s(self, context: int) -> float:
        """What one decode adds to a step."""
        return self.token_s + self.sample_s + context * self.context_s

    def chunk_s(self, start: int, tokens: int) -> float:
        """What a chunk of a prompt adds to a step."""
        attention_s = start * self.context_s + attended_pairs(start, tokens) * self.pair_s
        return tokens * self.token_s + attention_s

    def with_prompt_logprobs(self) -> "StepCosts":
        """The costs for a prompt that needs the logits of every token."""
        return replace(self, token_s=self.token_s + self.sample_s)

    def tokens_within(self, start: int, seconds: float) -> int:
        """The longest chunk from `start` that adds no more than `seconds` to a step."""
        seconds -= start * self.context_s
        if seconds <= 0:
            return 0
        first_s = self.token_s + start * self.pair_s
        # The root of the quadratic in `chunk_s`, in the form that allows a pair to cost nothing.
        divisor = first_s + math.sqrt(first_s**2 + 2 * self.pair_s * seconds)
        return int(2 * seconds / max(divisor, 1e-9))


class StepTimeModel:
    """Learns a worker's `costs` from its calibration and from each step that it observes."""

    def __init__(self, calibration: list[tuple[Work, float]]) -> None:
        self._calibration = CALIBRATION_WEIGHT * _moments(calibration)
        self._recent = np.zeros_like(self._calibration)
        self._unfitted: list[tuple[Work, float]] = []  # Times are at the calibration's speed.
        self._unfitted_s = 0.0
        self._slowness = 1.0
        self._variance = 0.01
        self._shape = _fit(self._calibration)
        self.costs = self._scaled()

    def observe(self, work: Work, seconds: float) -> None:
        predicted_s = self._shape.total_s(work) * self._slowness
        surprise = math.log(max(seconds, 1e-6) / predicted_s)
        surprise = max(-MAX_SURPRISE, min(surprise, MAX_SURPRISE))
        self._unfitted.append((work, predicted_s * math.exp(surprise) / self._slowness))
        self._unfitted_s += seconds

        influence = min(max(seconds, predicted_s) / SPEED_MEMORY_S, MAX_INFLUENCE)
        self._slowness *= math.exp(influence * surprise)
        self._variance += influence / 4 * (surprise**2 - self._variance)
        if self._unfitted_s < REFIT_EVERY_S:
            return

        self._recent *= math.exp(-self._unfitted_s / SHAPE_MEMORY_S)
        self._recent += _moments(self._unfitted)
        self._unfitted, self._unfitted_s = [], 0.0
        self._shape = _fit(self._calibration + self._recent)
        self.costs = self._scaled()

    def _scaled(self) -> StepCosts:
        *costs, _ = astuple(self._shape)
        scaled = StepCosts(*(cost * self._slowness for cost in costs))
        return replace(scaled, spread=math.sqrt(self._variance))


def _moments(steps: list[tuple[Work, float]]) -> NDArray[np.float64]:
    """The normal equations, with their right side as a last column.

    A relative error counts by the step's time. Counted by steps, the many small ones, whose tokens
    are nearly free, would make large steps look cheap.
    """
    rows = np.array([(*work, seconds) for work, seconds in steps], np.float64)
    rows /= np.sqrt(rows[:, -1:])
    return rows[:, :-1].T @ rows


def _fit(moments: NDArray[np.float64]) -> StepCosts:
    """Least squares with no cost below zero: the most negative one is dropped until none is."""
    scale = 1 / np.sqrt(np.maximum(moments.diagonal(), 1e-12))
    matrix = moments[:, :-1] * np.outer(scale, scale) + 1e-9 * np.eye(len(scale))
    right = moments[:, -1] * scale
    kept = list(range(len(scale)))
    while (solution := np.linalg.solve(matrix[np.ix_(kept, kept)], right[kept])).min() < 0:
        del kept[solution.argmin()]
    costs = np.zeros(len(scale))
    costs[kept] = solution * scale[kept]
    return StepCosts(*costs.tolist())
