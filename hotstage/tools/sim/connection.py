"""The connection between a router and a worker. Each side notices separately that it has ended."""

from collections.abc import Callable
from functools import partial

from hotstage.protos.worker_pb2 import Command, Report
from hotstage.router.control import events as router
from hotstage.tools.sim.clock import Clock, Link
from hotstage.worker import events as worker


class SimConnection:
    def __init__(
        self,
        clock: Clock,
        number: int,
        worker_id: str,
        tell_router: Callable[[router.Event], None],
        tell_worker: Callable[[worker.Event], None],
    ) -> None:
        self.number = number  # What the worker calls the router.
        self.up, self.down = Link(clock), Link(clock)
        self.is_cut = False
        self._worker_id = worker_id
        self._tell_router = tell_router
        self._tell_worker = tell_worker
        self._router_listens = self._worker_listens = True
        self._is_known = False

    def report(self, report: Report) -> None:
        if not self.is_cut:
            self.up.send(partial(self._hear_report, report))

    def command(self, command: Command) -> None:
        if not self.is_cut:
            self.down.send(partial(self._hear_command, command))

    def close_at_router(self) -> None:
        if self._router_listens and self._is_known:
            self._tell_router(router.WorkerLost(self._worker_id))
        self._router_listens = False

    def close_at_worker(self) -> None:
        if self._worker_listens:
            self._worker_listens = False
            self._tell_worker(worker.RouterLeft(self.number))

    def _hear_report(self, report: Report) -> None:
        if self._router_listens:
            self._is_known = True
            self._tell_router(router.Reported(self._worker_id, report))

    def _hear_command(self, command: Command) -> None:
        if self._worker_listens:
            self._tell_worker(worker.Commanded(self.number, command))
