"""Simulated time, and links that delay messages but keep their order."""

import heapq
import itertools
import random
from collections.abc import Callable

Callback = Callable[[], None]

LINK_DELAY_S = (0.0002, 0.002)


class Clock:
    def __init__(self, seed: int) -> None:
        self.now = 0.0
        self.random = random.Random(seed)
        self._agenda: list[tuple[float, int, Callback]] = []
        self._order = itertools.count()

    def call_at(self, time: float, callback: Callback) -> None:
        heapq.heappush(self._agenda, (max(time, self.now), next(self._order), callback))

    @property
    def is_idle(self) -> bool:
        return not self._agenda

    def tick(self) -> None:
        self.now, _, callback = heapq.heappop(self._agenda)
        callback()


class Link:
    """One direction of a connection."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._last_arrival = 0.0

    def stall(self, seconds: float) -> None:
        """Holds back everything that is sent from now on, until this much time has passed."""
        self._last_arrival = max(self._last_arrival, self._clock.now + seconds)

    def send(self, on_arrival: Callback, takes_s: float = 0.0) -> None:
        arrival = self._clock.now + takes_s + self._clock.random.uniform(*LINK_DELAY_S)
        self._last_arrival = max(self._last_arrival, arrival)
        self._clock.call_at(self._last_arrival, on_arrival)


class Wire:
    """A worker's network link to all the others, which carries one copy at a time."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._free_at = 0.0

    def occupy(self, seconds: float) -> float:
        """Returns how long from now the copy ends."""
        self._free_at = max(self._free_at, self._clock.now) + seconds
        return self._free_at - self._clock.now
