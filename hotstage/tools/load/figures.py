"""Statistics for both measured and simulated loads."""

import math

import numpy as np

MIN_SAMPLES = 5
PEAK_DEVIATIONS = 3


def percentile(values: list[float], rank: float) -> float | None:
    return float(np.percentile(values, rank)) if values else None


def has_enough_samples(samples: int, rank: float) -> bool:
    """Whether there are enough samples for at least one to lie beyond the percentile."""
    return samples >= max(100 / (100 - rank), MIN_SAMPLES)


def resident(rate: float, duration_s: float) -> float:
    """Little's Law: how many requests are open at once, on average."""
    return rate * duration_s


def peak_resident(mean: float) -> int:
    """The most requests that are likely to be open, if their number is a Poisson count."""
    return max(math.ceil(mean + PEAK_DEVIATIONS * math.sqrt(mean)), 1)


def cost_per_million(price_per_hour: float | None, tokens_per_s: float) -> float | None:
    if price_per_hour is None or tokens_per_s == 0:
        return None
    return price_per_hour / 3600 / tokens_per_s * 1e6
