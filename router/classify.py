"""Sorts a request into a traffic class."""

from collections.abc import Collection, Mapping

from hotstage.policy.types import BATCH, INTERACTIVE

CLASS_HEADER = "x-traffic-class"


def classify(headers: Mapping[str, str], service_tier: str | None, classes: Collection[str]) -> str:
    named = headers.get(CLASS_HEADER, "").strip().lower()
    if service_tier == "flex":
        return BATCH
    return named if named in classes else INTERACTIVE
