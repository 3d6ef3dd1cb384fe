"""The target to show beside a percentile, when requests were held to different targets."""

from collections.abc import Sequence

import numpy as np


def enforced_target_s(times_s: Sequence[float], targets_s: Sequence[float], rank: float) -> float:
    """Returns one target that this percentile exceeds only if too many times exceeded their own.

    It is the percentile of the times, divided by the percentile of time / own target. It lies
    between the smallest and the largest of the targets.
    """
    share = float(np.percentile(np.divide(times_s, targets_s), rank))
    if share == 0 or min(targets_s) == max(targets_s):
        return max(targets_s)
    return float(np.percentile(times_s, rank)) / share
