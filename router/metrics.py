"""What /metrics says. No label is ever a caller's text."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hotstage.router.core import RouterCore
from hotstage.router.outcome import FINISHED, Outcome
from hotstage.router.status import WORKER_GAUGES, class_status, worker_status

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.2, 0.4, 0.8, 1.5, 3, 6, 12, 30, 60, 150, 600)


class Metrics(Collector):
    def __init__(self, core: RouterCore) -> None:
        self._core = core
        self._registry = CollectorRegistry()
        self._registry.register(self)
        common: dict[str, Any] = {"namespace": "hotstage", "registry": self._registry}

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ["route", *labels], **common)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(
                f"{name}_seconds", meaning, ["route", *labels], buckets=SECONDS, **common
            )

        self._requests = counter("requests", "Ended requests.", "traffic_class", "outcome", "path")
        self._good = counter("good_requests", "Requests that finished within their targets.")
        self._missed = counter("missed_targets", "Targets that requests exceeded.", "target")
        self._prompt_tokens = counter("prompt_tokens", "Of ended requests that reached a worker.")
        self._output_tokens = counter("output_tokens", "Of ended requests.")
        self._embedded = counter("embedded_inputs", "Inputs that were given a vector.")
        self._first_token = histogram("first_token", "Time to the first token.")
        self._per_token = histogram("per_token", "A request's mean time for each later token.")
        self._worst_gap = histogram("worst_gap", "A request's longest wait between tokens.")
        self._completion = histogram("completion", "Time to the last token.")
        self._phases = histogram("phase", "Where a finished request's time went.", "phase")

    def record(self, ended: Outcome) -> None:
        route, timings = ended.request.route.name, ended.timings
        self._requests.labels(route, ended.traffic_class, ended.ending, ended.path).inc()
        self._good.labels(route).inc(ended.is_good)
        for target in ended.missed:
            self._missed.labels(route, target).inc()
        if ended.workers:
            self._prompt_tokens.labels(route).inc(len(ended.request.prompt_ids))
        if timings is None:
            return
        self._output_tokens.labels(route).inc(ended.output_tokens)
        self._first_token.labels(route).observe(timings.ttft_s)
        if ended.output_tokens > 1:
            self._per_token.labels(route).observe(timings.tpot_s)
            self._worst_gap.labels(route).observe(timings.max_gap_s)
        if ended.ending in FINISHED:
            self._completion.labels(route).observe(timings.completion_s)
            for phase in ("queue", "prefill", "transfer", "decode"):
                self._phases.labels(route, phase).observe(getattr(timings, f"{phase}_s"))

    def record_embedded(self, route: str, inputs: int, tokens: int) -> None:
        self._embedded.labels(route).inc(inputs)
        self._prompt_tokens.labels(route).inc(tokens)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        workers = worker_status(self._core)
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

        waiting = GaugeMetricFamily(
            "hotstage_router_waiting", "Requests that wait for a worker.", labels=["traffic_class"]
        )
        for traffic_class in class_status(self._core):
            waiting.add_metric([traffic_class["name"]], traffic_class["waiting"])
        yield waiting

        for name, meaning, totals in (
            ("kv_transfers", "Committed hand-offs.", self._core.transfers),
            ("kv_transfer_bytes", "KV in committed hand-offs.", self._core.transfer_bytes),
        ):
            counter = CounterMetricFamily(f"hotstage_{name}", meaning, labels=["transport"])
            for transport, total in totals.items():
                counter.add_metric([transport], total)
            yield counter
