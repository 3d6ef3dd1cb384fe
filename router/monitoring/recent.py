"""How each route has fared in the last minute, on this router."""

from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

from hotstage.policy.types import Route
from hotstage.router.embeddings.outcome import EmbeddingsOutcome
from hotstage.router.outcome import Outcome, Timings
from hotstage.router.request import Json

WINDOW_S = 60.0
MAX_KEPT = 2048  # For each route. A busier one has a shorter window.
LATENCIES = ("ttft_s", "tpot_s", "max_gap_s", "completion_s")


class _Ended(NamedTuple):
    at: float
    is_good: bool
    is_refused: bool
    output_tokens: int
    timings: Timings | None


class RecentOutcomes:
    def __init__(self) -> None:
        self._by_route: defaultdict[str, deque[_Ended]] = defaultdict(
            lambda: deque(maxlen=MAX_KEPT)
        )

    def add(self, outcome: Outcome, now: float) -> None:
        if outcome.ending != "cancelled":
            is_refused = outcome.ending == "refused"
            ended = _Ended(now, outcome.is_good, is_refused, outcome.output_tokens, outcome.timings)
            self._by_route[outcome.request.route.name].append(ended)

    def add_embeddings(self, outcome: EmbeddingsOutcome, now: float) -> None:
        if outcome.ending != "cancelled":
            ended = _Ended(now, outcome.is_good, outcome.ending == "refused", 0, None)
            self._by_route[outcome.call.route.name].append(ended)

    def summary(self, route: Route, now: float) -> Json:
        """Latencies are at the route's percentile."""
        kept = [one for one in self._by_route[route.name] if one.at > now - WINDOW_S]
        window_s = max(now - kept[0].at, 1.0) if len(kept) == MAX_KEPT else WINDOW_S
        good = [one for one in kept if one.is_good]
        timings = [one.timings for one in kept if one.timings]
        summary: Json = {
            "requests": len(kept),
            "refused": sum(one.is_refused for one in kept),
            "attainment": len(good) / len(kept) if kept else None,
            "good_tokens_per_second": sum(one.output_tokens for one in good) / window_s,
        }
        for name in LATENCIES:
            values = [getattr(one, name) for one in timings]
            summary[name] = float(np.percentile(values, route.slo.percentile)) if values else None
        return summary
