"""A policy after loading: checked, and with every default filled in."""

import math
from dataclasses import asdict, dataclass, field
from typing import Literal

from hotstage.config.policy.names import ANONYMOUS
from hotstage.engine.interface import BackendName, MatmulName, Quantization
from hotstage.kv_transfer.layout import TransportChoice

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INTERACTIVE = "interactive"
BATCH = "batch"
PREFILL = "prefill"
DECODE = "decode"
CLASS_HEADER = "x-traffic-class"
ANY_ORIGIN = "*"

Placement = Literal["adaptive", "split", "colocated"]
Scheduling = Literal["chunked", "prefill-first", "decode-first"]
PrefixCache = Literal["tenant", "shared", "none"]
Speculation = Literal["none", "lookup", "draft"]
Order = Literal["arrival", "deadline", "shortest"]
OnOverload = Literal["refuse", "demote", "queue"]
Endpoint = Literal["chat", "completions", "responses", "embeddings"]

ENDPOINT_PATHS: dict[str, Endpoint] = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completions",
    "/v1/responses": "responses",
    "/v1/embeddings": "embeddings",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Slo:
    """Latency targets. One that is not set is infinite."""

    ttft_s: float = math.inf
    ttft_per_1k_tokens_s: float = 0.0
    tpot_s: float = math.inf
    max_gap_s: float = math.inf
    completion_s: float = math.inf
    percentile: float = 95.0

    def first_token_s(self, prompt_tokens: int) -> float:
        return self.ttft_s + self.ttft_per_1k_tokens_s * prompt_tokens / 1000

    def stated(self) -> dict[str, float]:
        """For JSON, which has no infinity. `Slo(**slo.stated())` is the same."""
        return {name: value for name, value in asdict(self).items() if 0 < value < math.inf}


@dataclass(frozen=True, slots=True, kw_only=True)
class Batching:
    """A class's limits on each worker. None is `auto`."""

    max_batch_size: int | None = None
    max_batch_tokens: int | None = None  # In one step: one for a decode, many for a prompt.
    max_kv_share: float = 1.0
    max_wait_s: float | None = None
    order: Order = "deadline"


@dataclass(frozen=True, slots=True, kw_only=True)
class TrafficClass:
    slo: Slo = Slo()
    batching: Batching = Batching()
    min_share: float = 0.0
    max_requests: int = 4096  # Open at once, on each router.
    on_overload: OnOverload = "queue"


@dataclass(frozen=True, slots=True, kw_only=True)
class Match:
    """Every condition must hold. A tuple lists alternatives, and an empty one is no condition."""

    endpoints: tuple[Endpoint, ...] = ()
    headers: dict[str, tuple[str, ...]] = field(default_factory=dict)  # All in lower case.
    key_digests: tuple[str, ...] = ()  # SHA-256 of API keys, in hex.
    tenants: tuple[str, ...] = ()
    service_tiers: tuple[str, ...] = ()  # In lower case.
    stream: bool | None = None
    min_prompt_tokens: int = 0
    max_prompt_tokens: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Route:
    name: str
    match: Match | None = None  # With none, only its URL leads here.
    traffic_class: str = INTERACTIVE
    slo: Slo = Slo()
    max_output_tokens: int | None = None
    speculation: Speculation = "none"
    on_overload: OnOverload = "queue"


@dataclass(frozen=True, slots=True, kw_only=True)
class Tenant:
    weight: float = 1.0
    key_digests: tuple[str, ...] = ()  # SHA-256 of API keys, in hex.
    max_class: str = INTERACTIVE  # The most urgent that it may use.
    tokens_per_minute: int | None = None
    max_storage_bytes: int | None = None  # In place of the policy's.


@dataclass(frozen=True, slots=True, kw_only=True)
class Model:
    id: str = DEFAULT_MODEL
    revision: str | None = None
    served_name: str | None = None
    max_context: int | None = None
    chat_template: str | None = None  # Jinja source.
    draft: str | None = None
    quantization: Quantization = "none"


@dataclass(frozen=True, slots=True, kw_only=True)
class EmbeddingModel:
    id: str
    revision: str | None = None
    served_name: str | None = None
    truncate: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorParallel:
    """How many ranks share each layer, in a worker of each role."""

    prefill: int = 1
    decode: int = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Workers:
    backend: BackendName | None = None
    products: MatmulName = "exact"
    tensor_parallel: TensorParallel = TensorParallel()
    kv_tokens: int | None = None
    kv_transport: TransportChoice = "auto"
    prefix_cache: PrefixCache = "tenant"
    scheduling: Scheduling = "chunked"


def built_in_classes() -> dict[str, TrafficClass]:
    return {
        INTERACTIVE: TrafficClass(slo=Slo(ttft_s=0.4, tpot_s=0.033, max_gap_s=0.25)),
        BATCH: TrafficClass(
            slo=Slo(completion_s=600.0), batching=Batching(order="shortest"), min_share=0.05
        ),
    }


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    model: Model = Model()
    # Most urgent first: interactive, the file's own, and then batch.
    classes: dict[str, TrafficClass] = field(default_factory=built_in_classes)
    routes: tuple[Route, ...] = ()  # The file's own. No route has the name of a class.
    tenants: dict[str, Tenant] = field(default_factory=dict)
    workers: Workers = Workers()
    embeddings: EmbeddingModel | None = None
    store: str | None = field(default=None, repr=False)  # A Redis URL, which may hold a password.
    max_storage_bytes: int = 5 * 10**9  # For each tenant.
    cors_origins: tuple[str, ...] = ()  # As browsers spell them, in lower case.

    @property
    def has_keys(self) -> bool:
        return any(tenant.key_digests for tenant in self.tenants.values())

    @property
    def admits_anonymous(self) -> bool:
        """Whether a caller without a listed key is served."""
        return not self.has_keys or ANONYMOUS in self.tenants

    def max_storage_of(self, tenant: str) -> int:
        return self.tenants.get(tenant, Tenant()).max_storage_bytes or self.max_storage_bytes

    def class_route(self, name: str) -> Route:
        """Each class has a route of its own name, for requests that match none of the file's."""
        traffic_class = self.classes[name]
        return Route(
            name=name,
            traffic_class=name,
            slo=traffic_class.slo,
            on_overload=traffic_class.on_overload,
        )

    def all_routes(self) -> list[Route]:
        return [*self.routes, *map(self.class_route, self.classes)]
