"""Chooses the workers that compute a request's prompt and its answer.

A prefill worker may hand a request to a decode worker, and never the other way round: two workers
that waited for each other's blocks could deadlock.
"""

import math
from dataclasses import dataclass

from hotstage.policy.types import DECODE, PREFILL, Placement
from hotstage.router.entry import Entry
from hotstage.router.forecast import Outlook

COMFORTABLE = 0.7  # `adaptive` splits as long as that takes no more of any target than this,
WORTH_MIXING = 0.8  # or unless one worker would cut the strain to this part.
CROWDED_STEPS = 2  # With no pace to keep, a step this many times the shortest counts as full.


@dataclass(frozen=True, slots=True)
class Path:
    prefill: Outlook
    decode: Outlook
    copy_s: float = 0.0

    @property
    def is_split(self) -> bool:
        return self.prefill is not self.decode

    def forecasts(self, entry: Entry, waited_s: float) -> dict[str, tuple[float, float]]:
        """For each thing that could make the request or its neighbours late: (expected, limit)."""
        slo, decode = entry.route.slo, self.decode
        first_token_s = waited_s + self.prefill.first_token_s
        answer_s = self.copy_s + (entry.expected_tokens - 1) * decode.step_s
        forecasts = {
            "ttft": (first_token_s, entry.ttft_s),
            "completion": (first_token_s + answer_s, slo.completion_s),
        }
        if entry.has_token_targets and entry.request.max_tokens > 1:
            forecasts["tpot"] = (decode.step_s, decode.pace_s)
            forecasts["max_gap"] = (self.copy_s + decode.step_s, slo.max_gap_s)
            forecasts["room"] = (decode.fullness, 1.0)
        return forecasts

    def strain(self, entry: Entry, waited_s: float) -> float:
        """Above 1, a target is missed."""
        return max(expected / limit for expected, limit in self.forecasts(entry, waited_s).values())


def choose_path(
    entry: Entry, outlooks: list[Outlook], placement: Placement, now: float, *, may_wait: bool
) -> Path | None:
    """None if the request may wait, and every worker that could take its prompt has enough."""
    prefillers = [o for o in outlooks if o.worker.identity.role == PREFILL]
    decoders = [o for o in outlooks if o.worker.identity.role == DECODE]
    can_split = placement != "colocated" and prefillers and decoders and entry.attempt == 0

    def open_among(candidates: list[Outlook]) -> list[Outlook]:
        return [o for o in candidates if not (may_wait and _has_enough(o))]

    def cost(path: Path) -> tuple[bool, float]:
        strain = path.strain(entry, now - entry.request.arrived_at)
        return strain > 1, max(strain, _crowding(path.decode))

    split = None
    if can_split and (open_prefillers := open_among(prefillers)):
        prefill = min(open_prefillers, key=lambda outlook: outlook.first_token_s)
        decode = best_decoder(decoders)
        split = Path(prefill, decode, decode.worker.copy_s(entry.length, now))
    if placement == "split" and can_split:
        return split

    hosts = open_among((decoders or outlooks) if placement == "split" else outlooks)
    if not hosts:
        return None
    whole = min((Path(host, host) for host in hosts), key=lambda p: (cost(p), p.prefill.queued_s))
    if split is None or split.copy_s > max(split.prefill.first_token_s, split.decode.fill_s):
        return whole
    if split.prefill.is_idle and split.decode.is_idle:
        return split
    if split.prefill.queued_s > split.prefill.fill_s and split.decode.is_idle:
        return Path(split.decode, split.decode)  # It would idle while prompts queue.
    (is_late, split_cost), (is_late_whole, whole_cost) = cost(split), cost(whole)
    if is_late != is_late_whole:
        return whole if is_late else split
    return split if split_cost <= max(COMFORTABLE, whole_cost / WORTH_MIXING) else whole


def best_decoder(decoders: list[Outlook]) -> Outlook:
    return min(decoders, key=_crowding)


def _crowding(outlook: Outlook) -> float:
    pace_s = outlook.pace_s
    if pace_s == math.inf:
        pace_s = CROWDED_STEPS * outlook.worker.costs.shortest_s
    return max(outlook.step_s / pace_s, outlook.fullness)


def _has_enough(outlook: Outlook) -> bool:
    """A few steps' worth of prompts. The rest stay with the router, for whoever is free first."""
    return outlook.queued_s >= 3 * outlook.fill_s
