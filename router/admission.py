"""Whether to take a request: under overload, refusing some keeps the rest within their targets."""

import math
from dataclasses import dataclass

from hotstage.router.entry import Entry
from hotstage.router.forecast import prompt_s
from hotstage.router.placement import Path

PRESSURE_MEMORY_S = 10.0
PRESSURE_STEP = 0.1  # How far one decision moves the pressure.
OVERLOADED = 0.15
# How much of a target a forecast may take. A refusal is a certain miss, so a calm cluster gives
# the benefit of the doubt. An overloaded one admits everything at the limit, and needs headroom.
USABLE_WHEN_CALM = 1.1
USABLE_WHEN_OVERLOADED = 0.85
OWN_TARGETS = ("ttft", "completion")  # Only these can be risked without making others late.


@dataclass(frozen=True, slots=True)
class Refusal:
    reason: str
    retry_after_s: int


def out_of_reach(entry: Entry, path: Path) -> dict[str, float]:
    """The targets that the request would miss even with its workers to itself, and its times."""
    slo, prefill, decode = entry.route.slo, path.prefill.worker.costs, path.decode.worker.costs
    first_token_s = prefill.step_s + prompt_s(entry.prompt_amount(), prefill)
    step_s = decode.step_s + decode.decode_s(entry.length)
    alone = {
        "ttft": (first_token_s, entry.ttft_s),
        "tpot": (step_s, slo.tpot_s),
        "max_gap": (step_s, slo.max_gap_s),
        "completion": (first_token_s + (entry.expected_tokens - 1) * step_s, slo.completion_s),
    }
    return {target: seconds for target, (seconds, limit) in alone.items() if seconds > limit}


class Gate:
    """One class's admissions."""

    def __init__(self) -> None:
        self._pressure = 0.0  # About the part of recent requests that were refused.
        self._pressure_at = 0.0

    def judge(self, entry: Entry, path: Path, waited_s: float, now: float) -> Refusal | None:
        """`waited_s` includes its expected stay in the router's queue."""
        self._pressure *= math.exp((self._pressure_at - now) / PRESSURE_MEMORY_S)
        self._pressure_at = now
        if path.prefill.is_idle and path.decode.is_idle:
            return None
        overload = min(self._pressure / OVERLOADED, 1.0)
        if out_of_reach(entry, path):
            # Refusing it helps nobody, unless it would take the place of one that can be on time.
            reason = "it could not meet its targets, and requests that could are being turned away"
            return Refusal(reason, retry_after_s=1) if overload == 1 else None
        usable = USABLE_WHEN_CALM + overload * (USABLE_WHEN_OVERLOADED - USABLE_WHEN_CALM)
        refusal = _first_miss(entry, path, waited_s, usable)
        self._pressure += PRESSURE_STEP * (bool(refusal) - self._pressure)
        return refusal


def _first_miss(entry: Entry, path: Path, waited_s: float, usable: float) -> Refusal | None:
    for name, (expected, limit) in path.forecasts(entry, waited_s).items():
        outlook = path.prefill if name == "ttft" else path.decode
        allowed = limit * (usable if name in OWN_TARGETS else min(usable, 1.0))
        if expected <= allowed or (outlook.is_idle and name != "completion"):
            continue
        if name in OWN_TARGETS:
            wait_s = min(expected - allowed, 60)
            return Refusal(f"it would miss its {name} target of {limit:.3g} s", math.ceil(wait_s))
        reason = "the workers are full" if name == "room" else "answers would stream too slowly"
        return Refusal(reason, retry_after_s=1)
    return None
