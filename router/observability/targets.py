"""The target to show beside a percentile, when requests were held to different targets."""

from collections.abc import Sequence

import numpy as np


def enforced_target_s(times_s: Sequence[float], targets_s: Sequence[float], rank: float) -> float:
    """A target that this percentile of the times exceeds only if too many exceeded their own.

    Each time is taken as a share of its own target, and the result leaves the percentile of the
    times the same room as the percentile of those shares has. It lies among the targets.
    """
    share = float(np.percentile(np.divide(times_s, targets_s), rank))
    if share == 0 or min(targets_s) == max(targets_s):
        return max(targets_s)
    return float(np.percentile(times_s, rank)) / share
