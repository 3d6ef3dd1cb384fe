"""What routers that share workers know of each other's traffic.

A forecast counts the requests that peer routers have placed, fair queueing counts the tokens that
they have served, and a class that is paused on one router is paused on all.
"""

from collections.abc import Mapping

from hotstage.router.control.events import PeerNews, Placed
from hotstage.router.scheduling.dispatcher import Dispatcher
from hotstage.router.scheduling.ledger import Amount, RequestGroup, Tally, WorkerRecord
from hotstage.router.scheduling.outcome import Outcome

NEWS_INTERVAL_S = 0.2
PEER_TIMEOUT_S = 3.0  # A peer that is silent for this long is lost.
MAX_SERVED = 4096  # Ended requests in one piece of news.


class Peers:
    """Writes this router's news, and applies its peers' news to the ledger and the backlogs."""

    def __init__(self, workers: Mapping[str, WorkerRecord], dispatcher: Dispatcher) -> None:
        self._workers = workers
        self._dispatcher = dispatcher
        self._router_ids: set[str] = set()
        self._paused_at = 0.0
        self._served: list[tuple[str, str, int]] = []

    def pause(self, classes: frozenset[str], wall_time: float) -> None:
        """Sets the paused classes. This outranks all earlier news, even if our clock is behind."""
        self._paused_at = max(wall_time, self._paused_at + 0.001)
        self._dispatcher.paused = classes

    def note_ended(self, outcome: Outcome) -> None:
        if self._router_ids and outcome.workers and len(self._served) < MAX_SERVED:
            tokens = len(outcome.request.prompt_ids) + outcome.output_tokens
            self._served.append((outcome.traffic_class, outcome.request.tenant, tokens))

    def take_news(self) -> PeerNews:
        """Returns this router's news for its peers. Each ended request is told of once."""
        served, self._served = self._served, []
        placed = {
            worker_id: (_flattened(worker.prompts), _flattened(worker.decodes))
            for worker_id, worker in self._workers.items()
            if worker.prompts or worker.decodes
        }
        paused = self._paused_at, sorted(self._dispatcher.paused)
        return PeerNews(paused=paused, served=served, placed=placed)

    def learn(self, router_id: str, news: PeerNews) -> None:
        self._router_ids.add(router_id)
        for traffic_class, tenant, tokens in news.served:
            self._dispatcher.charge(traffic_class, tenant, tokens)
        for worker_id, worker in self._workers.items():
            prompts, decodes = news.placed.get(worker_id, ([], []))
            worker.prompts.of_peer_routers[router_id] = _pooled(prompts, worker)
            worker.decodes.of_peer_routers[router_id] = _pooled(decodes, worker)
        paused_at, classes = news.paused
        if paused_at > self._paused_at:
            self._paused_at, self._dispatcher.paused = paused_at, frozenset(classes)

    def forget(self, router_id: str) -> None:
        self._router_ids.discard(router_id)
        for worker in self._workers.values():
            worker.prompts.of_peer_routers.pop(router_id, None)
            worker.decodes.of_peer_routers.pop(router_id, None)


def _flattened(tally: Tally) -> Placed:
    groups = tally.groups.items()
    return [(group, (one.requests, one.tokens, one.pairs, one.context)) for group, one in groups]


def _pooled(placed: Placed, worker: WorkerRecord) -> dict[RequestGroup, Amount]:
    """Merges a peer's tenants, since a router can weigh only the tenants of its own requests."""
    groups: dict[RequestGroup, Amount] = {}
    for group, (requests, tokens, pairs, context) in placed:
        held = requests * worker.footprint.held_tokens(context / max(requests, 1))
        amount = Amount(requests, tokens, pairs, context, held)
        groups.setdefault(group.pooled(), Amount()).add(amount, 1)
    return groups
