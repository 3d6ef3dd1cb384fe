"""Things that go wrong in a SimCluster, with the delays that real links have in noticing."""

from functools import partial

from hotstage.net import SILENCE_LIMIT_S
from hotstage.protos.worker_pb2 import Identity
from hotstage.router.control.events import WorkerLost, WorkerStarting
from hotstage.router.runtime.links import TIMEOUT_S
from hotstage.worker.events import Leaving


def after(cluster, seconds, callback):
    cluster.clock.call_at(cluster.clock.now + seconds, callback)


def replace_later(cluster, worker, seconds):
    """As Ray does."""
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
    worker.connections[-1].up.stall(seconds)
    worker.connections[-1].down.stall(seconds)


def partition(cluster, worker, seconds):
    """From the router. The worker runs on, until it too finds the link dead."""
    connection = worker.connections[-1]
    connection.is_cut = True
    after(cluster, TIMEOUT_S, connection.close_at_router)
    after(cluster, min(seconds, SILENCE_LIMIT_S), connection.close_at_worker)
    after(cluster, max(seconds, TIMEOUT_S) + 0.01, worker.connect)


def freeze(cluster, worker, seconds):
    """When it thaws, it first sends what it had to say to a router that may have hung up."""
    worker.freeze()
    after(cluster, seconds, worker.thaw)
    if seconds > TIMEOUT_S:
        connection = worker.connections[-1]
        after(cluster, TIMEOUT_S, connection.close_at_router)
        after(cluster, seconds + 0.01, connection.close_at_worker)
        after(cluster, seconds + 0.02, worker.connect)


def terminate(cluster, worker):
    """As SIGTERM does."""

    def stop_if_empty():
        worker.kill() if worker.core.is_empty else after(cluster, 0.25, stop_if_empty)

    worker.dispatch(Leaving())
    after(cluster, 0.25, stop_if_empty)
