"""A router's service, on the simulated clock."""

from collections.abc import Callable
from functools import partial

from hotstage.router.control.core import RouterCore
from hotstage.router.control.events import (
    Action,
    Event,
    PeerReported,
    Send,
    Ticked,
    WorkerLost,
    WorkerStarting,
)
from hotstage.router.control.peers import NEWS_INTERVAL_S
from hotstage.tools.sim.clock import Clock, Link
from hotstage.tools.sim.connection import SimConnection


class SimRouter:
    """The real router core. It ticks and sends news only when that matters, so time can stop."""

    def __init__(
        self,
        core: RouterCore,
        clock: Clock,
        routers: list["SimRouter"],
        tell_caller: Callable[[Action], None],
    ) -> None:
        """It adds itself to `routers`, and is alive for as long as it is in that list."""
        self.id = f"router-{len(routers)}-at-{clock.now:g}"
        self.core = core
        self.connections: dict[str, SimConnection] = {}  # The latest to each worker.
        self._clock = clock
        self._routers = routers
        self._tell_caller = tell_caller
        self._to_peers = Link(clock)
        self._has_news = False
        routers.append(self)
        for router in routers:
            router._note_news()

    @property
    def is_alive(self) -> bool:
        return self in self._routers

    def dispatch(self, event: Event) -> None:
        if not self.is_alive:
            return
        actions = self.core.handle(event, self._clock.now)
        for action in actions:
            if isinstance(action, Send):
                self.connections[action.worker_id].command(action.command)
            else:
                self._tell_caller(action)
        if actions or not isinstance(event, PeerReported):
            self._note_news()
        if not self.core.workers and isinstance(event, WorkerLost | WorkerStarting):
            self._clock.call_at(self.core.starts.give_up_at, partial(self.dispatch, Ticked()))

    def assert_no_leaks(self) -> None:
        classes, workers = self.core.dispatcher.classes.values(), self.core.workers.values()
        tallies = [tally for worker in workers for tally in (worker.prompts, worker.decodes)]
        held = {
            "requests": self.core.requests or any(one.open.by_tenant for one in classes),
            "a backlog": any(one.backlog.queue or one.backlog.prompts for one in classes),
            "placements": any(tally.groups for tally in tallies),
            "peers' placements": any(any(tally.of_peer_routers.values()) for tally in tallies),
            "reported blocks": any(worker.load.kv_blocks_used for worker in workers),
        }
        leaked = [name for name, things in held.items() if things]
        assert not leaked, f"{self.id} still has {', '.join(leaked)}."

    def _note_news(self) -> None:
        if len(self._routers) > 1 and not self._has_news:
            self._has_news = True
            self._clock.call_at(self._clock.now + NEWS_INTERVAL_S, self._tell_peers)

    def _tell_peers(self) -> None:
        self._has_news = False
        if self.is_alive:
            report = PeerReported(self.id, self.core.peers.take_news())
            for peer in self._routers:
                if peer is not self:
                    self._to_peers.send(partial(peer.dispatch, report))
