"""What /metrics and /status say. No label is ever a caller's text."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hotstage.router.core import RouterCore
from hotstage.router.generation import Generation

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.2, 0.4, 0.8, 1.5, 3, 6, 12, 30, 60, 150, 600)

WORKER_GAUGES = {
    "running": "Sequences that hold KV blocks.",
    "waiting": "Sequences that wait for a place or for blocks.",
    "kv_blocks_used": "KV blocks that live requests hold.",
    "kv_blocks_total": "KV blocks in the pool.",
}


def cluster_status(core: RouterCore) -> dict[str, Any]:
    records = sorted(core.workers.values(), key=lambda worker: worker.identity.id)
    workers = [
        {name: getattr(worker.identity, name) for name in ("id", "role", "host", "pid")}
        | {name: getattr(worker.load, name) for name in (*WORKER_GAUGES, "preemptions")}
        for worker in records
    ]
    fingerprints = {worker.identity.fingerprint for worker in records}
    return {
        "workers": workers,
        "kv_transfers": core.transfers.total(),
        "kv_transfer_bytes": core.transfer_bytes.total(),
        "exact": len(fingerprints) == 1 and all(worker.identity.exact for worker in records),
    }


class Metrics(Collector):
    def __init__(self, core: RouterCore) -> None:
        self._core = core
        self._registry = CollectorRegistry()
        self._registry.register(self)
        common: dict[str, Any] = {"namespace": "hotstage", "registry": self._registry}
        by_class = {"labelnames": ["traffic_class"], **common}
        self._requests = Counter(
            "requests", "Requests that have ended.", ["traffic_class", "outcome"], **common
        )
        self._prompt_tokens = Counter("prompt_tokens", "Of ended requests.", **by_class)
        self._output_tokens = Counter("output_tokens", "Of ended requests.", **by_class)
        self._first_token = Histogram(
            "first_token_seconds", "Time to the first token.", buckets=SECONDS, **by_class
        )
        self._completion = Histogram(
            "completion_seconds", "Time to the last token.", buckets=SECONDS, **by_class
        )

    def record(self, ended: Generation) -> None:
        traffic_class = ended.request.traffic_class
        outcome = "failed" if ended.error else ended.finish_reason or "cancelled"
        self._requests.labels(traffic_class, outcome).inc()
        self._prompt_tokens.labels(traffic_class).inc(len(ended.request.prompt_ids))
        self._output_tokens.labels(traffic_class).inc(ended.output_tokens)
        if ended.output_tokens:
            self._first_token.labels(traffic_class).observe(ended.first_token_at - ended.arrived_at)
        if ended.finish_reason:
            self._completion.labels(traffic_class).observe(ended.last_token_at - ended.arrived_at)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        workers = cluster_status(self._core)["workers"]
        labels = ["worker", "role"]
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {
            name: GaugeMetricFamily(f"hotstage_worker_{name}", meaning, labels=labels)
            for name, meaning in WORKER_GAUGES.items()
        }
        families["preemptions"] = CounterMetricFamily(
            "hotstage_worker_preemptions", "Sequences whose KV was dropped.", labels=labels
        )
        for name, family in families.items():
            for worker in workers:
                family.add_metric([worker["id"], worker["role"]], worker[name])
            yield family

        for name, meaning, totals in (
            ("kv_transfers", "Committed hand-offs.", self._core.transfers),
            ("kv_transfer_bytes", "KV in committed hand-offs.", self._core.transfer_bytes),
        ):
            counter = CounterMetricFamily(f"hotstage_{name}", meaning, labels=["transport"])
            for transport, total in totals.items():
                counter.add_metric([transport], total)
            yield counter
