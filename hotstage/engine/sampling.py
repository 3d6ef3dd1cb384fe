"""Chooses the next token: a pure function of the logits, the settings and the position.

It keeps no generator state, so a request gets the same token on whichever worker samples it.
"""

import math

import numpy as np
from numpy.typing import NDArray

from hotstage.core.steering import Adjustment
from hotstage.core.step import Sample
from hotstage.protos.worker_pb2 import Sampling

Logits = NDArray[np.float32]
TokenIds = NDArray[np.intp]

# Below this, dividing by the temperature could overflow, and the draw is the top token anyway.
GREEDY_BELOW = 1e-5


def sample(
    logits: Logits, sampling: Sampling, position: int, adjustment: Adjustment | None = None
) -> Sample:
    """logits: [vocabulary], unchanged. Logprobs are the model's own, whatever the settings."""
    adjusted = logits if adjustment is None else adjust(logits, adjustment)
    if sampling.temperature < GREEDY_BELOW:
        token_id = int(adjusted.argmax())
    else:
        token_id = _draw(adjusted, sampling, position)
    if not sampling.HasField("logprobs"):
        return Sample(token_id)
    return score(logits, token_id, sampling.logprobs)


def adjust(logits: Logits, adjustment: Adjustment) -> Logits:
    adjusted = logits.copy()
    repeated, penalty = logits[adjustment.repeated_ids], np.float32(adjustment.repetition_penalty)
    adjusted[adjustment.repeated_ids] = np.where(
        repeated > 0, repeated / penalty, repeated * penalty
    )
    adjusted[adjustment.added_ids] += adjustment.added
    if adjustment.allowed is not None:
        bits = np.unpackbits(
            adjustment.allowed.view(np.uint8), count=len(logits), bitorder="little"
        )
        adjusted[bits == 0] = -np.inf
    return adjusted


def score(logits: Logits, token_id: int, alternatives: int) -> Sample:
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    top_ids = _likeliest(logits, alternatives)
    return Sample(
        token_id,
        logprob=float(logprobs[token_id]),
        top_ids=tuple(top_ids.tolist()),
        top_logprobs=tuple(logprobs[top_ids].tolist()),
    )


def _draw(logits: Logits, sampling: Sampling, position: int) -> int:
    """Gumbel-max: add noise to each candidate's score and take the highest."""
    scores = (logits - logits.max()) / np.float32(sampling.temperature)
    candidates = np.arange(len(scores))
    if sampling.top_k:
        candidates = _likeliest(scores, sampling.top_k)
    if sampling.top_p < 1:
        kept = scores[candidates]
        candidates = candidates[_likeliest(kept, _nucleus_size(kept, sampling.top_p))]
    if sampling.min_p:
        candidates = candidates[scores[candidates] >= np.float32(math.log(sampling.min_p))]

    # Noise is indexed by token id, so it does not depend on which other tokens are candidates.
    generator = np.random.Philox(key=sampling.seed, counter=[0, position, 0, 0])
    bits = np.asarray(generator.random_raw(len(scores)))[candidates]
    uniform = ((bits >> 12) + 0.5) * 2.0**-52  # Strictly between 0 and 1.
    return int(candidates[np.argmax(scores[candidates] - np.log(-np.log(uniform)))])


def _nucleus_size(scores: Logits, top_p: float) -> int:
    """How many of the likeliest tokens it takes to reach a probability of `top_p`."""
    mass = np.cumsum(np.exp(np.sort(scores)[::-1]), dtype=np.float64)
    return int(np.searchsorted(mass, top_p * mass[-1])) + 1


def _likeliest(scores: Logits, count: int) -> TokenIds:
    """The indices of the highest scores, best first. A tie goes to the lower index."""
    count = min(count, len(scores))
    if count == 0:
        return np.empty(0, np.intp)
    threshold = np.partition(scores, -count)[-count]
    contenders = np.flatnonzero(scores >= threshold)
    return contenders[np.argsort(-scores[contenders], kind="stable")[:count]]
