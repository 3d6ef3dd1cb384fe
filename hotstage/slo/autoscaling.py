"""Turns a pool's demand into its size. The pool grows at once, and shrinks only after a delay."""

import math

SCALE_DOWN_AFTER_S = 300


class Scaler:
    """Keeps a pool at the largest size that its demand has called for within the delay."""

    def __init__(self, least: int, most: int, downscale_delay_s: float) -> None:
        self._least = least
        self._most = most
        self._downscale_delay_s = downscale_delay_s
        self._needed_at: dict[int, float] = {}  # When each size was last called for.

    def size(self, demand: float | None, current: int, now: float) -> int:
        """Returns the pool's size. With no demand reported, as after a restart, it is unchanged."""
        if demand is None or not self._needed_at:
            self._needed_at[current] = now
        if demand is not None:
            self._needed_at[max(self._least, min(math.ceil(demand), self._most))] = now
        return max(
            size for size, at in self._needed_at.items() if at >= now - self._downscale_delay_s
        )
