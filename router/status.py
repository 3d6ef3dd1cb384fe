"""What /status says."""

from dataclasses import asdict
from typing import Any

from hotstage.router.core import RouterCore

WORKER_FACTS = ("id", "role", "host", "pid", "tensor_parallel", "kv_bytes_per_token")
WORKER_COUNTS = ("preemptions", "guesses", "right_guesses")
WORKER_GAUGES = {
    "running": "Sequences that hold KV blocks.",
    "waiting": "Sequences that wait for a place or for blocks.",
    "kv_blocks_used": "KV blocks that live requests hold.",
    "kv_blocks_total": "KV blocks in the pool.",
}


def cluster_status(core: RouterCore, refused_edit: str | None) -> dict[str, Any]:
    identities = [worker.identity for worker in core.workers.values()]
    fingerprints = {identity.fingerprint for identity in identities}
    return {
        "workers": worker_status(core),
        "classes": class_status(core),
        "routes": _route_status(core),
        "refused_edit": refused_edit,
        "kv_transfers": core.transfers.total(),
        "kv_transfer_bytes": core.transfer_bytes.total(),
        "pairs": _pair_status(core),
        "exact": len(fingerprints) == 1 and all(identity.exact for identity in identities),
    }


def worker_status(core: RouterCore) -> list[dict[str, Any]]:
    return [
        {name: getattr(worker.identity, name) for name in WORKER_FACTS}
        | {name: getattr(worker.load, name) for name in (*WORKER_GAUGES, *WORKER_COUNTS)}
        | {"step_time": asdict(worker.costs)}
        for _, worker in sorted(core.workers.items())
    ]


def class_status(core: RouterCore) -> list[dict[str, Any]]:
    dispatcher = core.dispatcher
    states = {name: dispatcher.classes[name] for name in dispatcher.rules.policy.classes}
    return [
        {"name": name, "open": state.open.total, "waiting": len(state.backlog.queue)}
        for name, state in states.items()
    ]


def _pair_status(core: RouterCore) -> list[dict[str, Any]]:
    return [
        {
            "from": holder_id,
            "to": receiver_id,
            "transport": source.transport,
            "transfers": source.transfers,
            "bytes_per_second": round(source.size_bytes / source.moving_s),
        }
        for receiver_id, receiver in sorted(core.workers.items())
        for holder_id, source in sorted(receiver.sources.items())
    ]


def _route_status(core: RouterCore) -> list[dict[str, Any]]:
    dispatcher = core.dispatcher
    return [
        {
            "name": route.name,
            "class": route.traffic_class,
            "targets": route.slo.stated(),
            "typical_output_tokens": dispatcher.lengths.typical(route.name),
            "unreachable_targets": {
                target: requests
                for (name, target), requests in dispatcher.unreachable.items()
                if name == route.name
            },
        }
        for route in dispatcher.rules.policy.all_routes()
    ]
