"""How a step takes prompts: in turn, and in chunks, so that a newcomer never waits long."""

import math

from hotstage.scheduler.sequence import Chunk, Sequence
from hotstage.slo.fairness import Fairness
from hotstage.slo.step_time import StepCosts


def turn_of(prompt: Sequence, order: str, fairness: Fairness, now: float) -> tuple[float, ...]:
    """Lower goes first. It is the queue's order, so a newcomer can overtake a half-done prompt."""
    deadlines = prompt.deadlines
    passed_over_at = min(deadlines.passed_over_at(order), now)
    return (
        fairness.rank(deadlines.tenant),
        passed_over_at,
        deadlines.place_in(order),
        deadlines.arrived_at,
    )


def cut_chunk(prompt: Sequence, costs: StepCosts, room_s: float, least: int, most: int) -> Chunk:
    """As much of the prompt as fits the time, within a least and a most number of tokens."""
    fitting = max(costs.tokens_within(prompt.computed, room_s), least)
    tokens = min(fitting, most, prompt.tokens_to_compute, prompt.table.room(prompt.computed))
    return Chunk(prompt, tokens, is_sampled=tokens == prompt.tokens_to_compute)


def is_late_in_chunks(prompt: Sequence, costs: StepCosts, start: float, fill_s: float) -> bool:
    """Each chunk pays for a step of its own, which a first token may not be able to afford."""
    work_s = costs.chunk_s(prompt.computed, prompt.tokens_to_compute)
    chunked_s = work_s + math.ceil(work_s / (fill_s - costs.step_s)) * costs.step_s
    return start + chunked_s * (1 + costs.spread) > prompt.deadlines.first_due
