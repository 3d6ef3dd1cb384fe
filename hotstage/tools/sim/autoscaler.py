"""What Ray Serve does for an autoscaled pool, with the production policy."""

from collections.abc import Callable

from hotstage.slo.autoscaling import SCALE_DOWN_AFTER_S, Scaler
from hotstage.tools.sim.clock import Clock
from hotstage.tools.sim.worker import SimWorker
from hotstage.worker.events import Leaving

START_UP_S = 120.0  # Assumed: a pod, and a large model from a warm cache.


class SimPool:
    def __init__(
        self, clock: Clock, add_worker: Callable[[], SimWorker], least: int, most: int
    ) -> None:
        """The pool starts with `most` workers."""
        self._clock = clock
        self._add_worker = add_worker
        self._scaler = Scaler(least, most, SCALE_DOWN_AFTER_S)
        self._running = [add_worker() for _ in range(most)]
        self._ready_at: list[float] = []
        self._leaving: list[SimWorker] = []

    @property
    def paid_for(self) -> int:
        """The workers that hold GPUs, including those that are starting or draining."""
        return len(self._running) + len(self._ready_at) + len(self._leaving)

    def adjust(self) -> None:
        now, running = self._clock.now, self._running
        while self._ready_at and self._ready_at[0] <= now:
            del self._ready_at[0]
            running.append(self._add_worker())
        for worker in [worker for worker in self._leaving if worker.core.is_empty]:
            self._leaving.remove(worker)
            worker.kill()

        current = len(running) + len(self._ready_at)
        wanted = self._scaler.size(running[0].core.demand, current, now)
        self._ready_at += [now + START_UP_S] * (wanted - current)
        for _ in range(current - wanted):
            if self._ready_at:
                self._ready_at.pop()
            else:
                self._leaving.append(running.pop())
                self._leaving[-1].dispatch(Leaving())
