"""Things that go wrong in a SimCluster, with the delays that real links have in noticing."""

from functools import partial

from hotstage.net import SILENCE_LIMIT_S
from hotstage.protos.worker_pb2 import Identity
from hotstage.router.control.events import PeerLost, WorkerLost, WorkerStarting
from hotstage.router.control.peers import PEER_TIMEOUT_S
from hotstage.router.runtime.links import TIMEOUT_S
from hotstage.worker.events import Leaving


def after(cluster, seconds, callback):
    cluster.clock.call_at(cluster.clock.now + seconds, callback)


def replace_later(cluster, worker, seconds):
    """Starts a replacement for the worker, as Ray does."""
    after(cluster, seconds, partial(cluster.add_worker, worker.id.partition("-")[0]))


def start_slowly(cluster, role, seconds, *, fails=False):
    """A worker links to the router at once, and has loaded its model, or died, after this long."""
    worker_id = f"{role}-{len(cluster.fabric.workers)}"
    cluster.dispatch(WorkerStarting(Identity(id=worker_id, role=role)))
    if fails:
        after(cluster, seconds, partial(cluster.dispatch, WorkerLost(worker_id)))
    else:
        after(cluster, seconds, partial(cluster.add_worker, role))


def delay(worker, seconds):
    for connection in worker.connections:
        connection.up.stall(seconds)
        connection.down.stall(seconds)


def partition(cluster, worker, seconds, router):
    """Cuts the worker off from one router. It runs on, until it too finds the link dead."""
    connection = router.connections[worker.id]
    connection.is_cut = True
    after(cluster, TIMEOUT_S, connection.close_at_router)
    after(cluster, min(seconds, SILENCE_LIMIT_S), connection.close_at_worker)
    after(cluster, max(seconds, TIMEOUT_S) + 0.01, partial(worker.connect, router))


def freeze(cluster, worker, seconds):
    """When it thaws, it first sends what it had to say to routers that may have hung up."""
    worker.freeze()
    after(cluster, seconds, worker.thaw)
    if seconds > TIMEOUT_S:
        for router in cluster.fabric.routers:
            connection = router.connections[worker.id]
            after(cluster, TIMEOUT_S, connection.close_at_router)
            after(cluster, seconds + 0.01, connection.close_at_worker)
            after(cluster, seconds + 0.02, partial(worker.connect, router))


def kill_router(cluster, router):
    """Its callers lose their connections, and its peers find it silent."""
    cluster.fabric.routers.remove(router)
    for connection in router.connections.values():
        connection.down.send(connection.close_at_worker)
    for peer in cluster.fabric.routers:
        after(cluster, PEER_TIMEOUT_S, partial(peer.dispatch, PeerLost(router.id)))
    for caller in cluster.callers.values():
        if caller.router is router:
            caller.outcome = caller.outcome or "cut off"


def terminate(cluster, worker):
    """Drains the worker and then ends it, as SIGTERM does."""

    def stop_if_empty():
        worker.kill() if worker.core.is_empty else after(cluster, 0.25, stop_if_empty)

    worker.dispatch(Leaving())
    after(cluster, 0.25, stop_if_empty)
