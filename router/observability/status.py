"""What /status says."""

import time
from dataclasses import asdict
from typing import Any

from hotstage.router.control.core import RouterCore
from hotstage.router.control.handshakes import explain
from hotstage.router.observability.frontier import frontier, knee, operating_point
from hotstage.router.runtime.service import Router

REASON_WITHHELD = "The server's log says why, as does /status when asked with the admin key."
START_FACTS = ("id", "role", "host", "pid")
WORKER_FACTS = (*START_FACTS, "tensor_parallel", "kv_bytes_per_token")
WORKER_LOAD = (
    *("running", "waiting", "kv_blocks_used", "kv_blocks_total", "draining"),
    *("preemptions", "guesses", "right_guesses"),
)


def cluster_status(router: Router) -> dict[str, Any]:
    core = router.core
    identities = [worker.identity for worker in core.workers.values()]
    fingerprints = {identity.fingerprint for identity in identities}
    return {
        "model": router.settings.served_name,
        "weights": core.weights,
        "system_fingerprint": router.system_fingerprint,
        "max_context": router.settings.max_context,
        "outage": router.outage,
        "routers": [router.peer_routers.own(), *router.peer_routers.others.values()],
        "pools": _pool_status(router),
        "workers": _worker_status(core),
        "starting": _start_status(core),
        "refused_workers": [
            {"id": worker_id, "weights": weights} for worker_id, weights in core.refused.items()
        ],
        "classes": _class_status(core),
        "routes": _route_status(router),
        "refused_edit": router.refused_edit,
        "kv_transfers": core.transfers.total(),
        "kv_transfer_bytes": core.transfer_bytes.total(),
        "pairs": _pair_status(core),
        "unusable_pairs": _unusable_pairs(core),
        "workers_lost": core.failure_counts.workers_lost,
        "latest_losses": list(map(asdict, core.failure_counts.latest_losses)),
        "restarts": dict(core.failure_counts.restarts),
        "exact": len(fingerprints) == 1 and all(identity.exact for identity in identities),
    }


def callers_status(router: Router, its_routes: list[str]) -> dict[str, Any]:
    """Without what only the operator may see: other callers' routes, and the policy's text."""
    status = cluster_status(router)
    return status | {
        "routes": [route for route in status["routes"] if route["name"] in its_routes],
        "refused_edit": router.refused_edit and REASON_WITHHELD,
    }


def _pool_status(router: Router) -> list[dict[str, Any]]:
    core = router.core
    return [
        {
            "role": role,
            "workers": len(workers),
            "min_workers": pool.workers,
            "max_workers": pool.max_workers,
            "demand": core.demand.workers[role],
            **operating_point(workers),
            "knee": knee(workers, core.dispatcher.rules),
            "frontier": frontier(workers),
        }
        for role, pool in router.settings.pools.items()
        if (workers := core.pool(role))
    ]


def _worker_status(core: RouterCore) -> list[dict[str, Any]]:
    return [
        {name: getattr(worker.identity, name) for name in WORKER_FACTS}
        | {name: getattr(worker.load, name) for name in WORKER_LOAD}
        | {"step_time": asdict(worker.costs)}
        for _, worker in sorted(core.workers.items())
    ]


def _start_status(core: RouterCore) -> list[dict[str, Any]]:
    return [
        {name: getattr(start.identity, name) for name in START_FACTS}
        | {
            "stage": "meeting peers" if worker_id in core.loaded else "loading",
            "elapsed_s": round(time.monotonic() - start.began_at, 1),
        }
        for worker_id, start in sorted(core.starts.under_way.items())
    ]


def _unusable_pairs(core: RouterCore) -> list[dict[str, Any]]:
    return [
        {"from": producer_id, "to": receiver_id, "reason": explain(meeting)}
        for receiver_id, receiver in sorted(core.loaded.items())
        for producer_id, meeting in sorted(receiver.failed_meetings.items())
    ]


def _class_status(core: RouterCore) -> list[dict[str, Any]]:
    dispatcher, classes = core.dispatcher, []
    for name in dispatcher.rules.policy.classes:
        state = dispatcher.classes[name]
        prompts = sum(worker.prompts.of_class(name).requests for worker in core.workers.values())
        classes.append(
            {
                "name": name,
                "open": state.open.total,
                "waiting": len(state.backlog.queue),
                "prefilling": round(prompts),
                "paused": name in dispatcher.paused,
            }
        )
    return classes


def _pair_status(core: RouterCore) -> list[dict[str, Any]]:
    return [
        {
            "from": producer_id,
            "to": receiver_id,
            "transport": source.transport,
            "transfers": source.transfers,
            "bytes_per_second": round(source.size_bytes / source.moving_s),
        }
        for receiver_id, receiver in sorted(core.workers.items())
        for producer_id, source in sorted(receiver.sources.items())
    ]


def _route_status(router: Router) -> list[dict[str, Any]]:
    dispatcher = router.core.dispatcher
    return [
        {
            "name": route.name,
            "class": route.traffic_class,
            "targets": route.slo.stated(),
            "on_overload": route.on_overload,
            "last_minute": router.recent.summary(route, time.monotonic()),
            "typical_output_tokens": dispatcher.lengths.typical(route.name),
            "unreachable_targets": {
                target: requests
                for (name, target), requests in dispatcher.unreachable.items()
                if name == route.name
            },
        }
        for route in dispatcher.rules.policy.all_routes()
    ]
