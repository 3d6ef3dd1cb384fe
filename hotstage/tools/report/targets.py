"""Latency targets, as policy files spell them."""

import math

from hotstage.config.policy.types import Slo

TARGETS = ("ttft", "tpot", "max_gap", "completion")


def as_yaml(slo: Slo) -> str:
    targets = slo.stated()
    percentile = targets.pop("percentile")
    items = [f"{name.removesuffix('_s')}: {typed(seconds)}" for name, seconds in targets.items()]
    if percentile != Slo().percentile:
        items.append(f"percentile: {percentile:g}")
    return f"{{{', '.join(items)}}}" if targets else "none"


def in_words(route: str, slo: Slo) -> str:
    targets = as_yaml(slo)
    outcome = "answered, and has no targets" if targets == "none" else f"within {targets}"
    return f"The route {route} needs {slo.percentile:g}% of requests {outcome}."


def at_least(target_s: float, needed_s: float) -> float:
    """The target; or, if that is too tight, what is needed, rounded up to two figures."""
    if needed_s <= target_s:
        return target_s
    unit = 10.0 ** (math.floor(math.log10(needed_s)) - 1)
    return round(math.ceil(needed_s / unit) * unit, 6)


def typed(seconds: float) -> str:
    return f"{seconds * 1000:g}ms" if seconds < 1 else f"{seconds:g}s"
