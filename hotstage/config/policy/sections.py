"""The keys of a policy file, as written. None stands for a key that was left out.

The docstrings are what an editor shows, by way of the JSON Schema.
"""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from hotstage.config.policy import values
from hotstage.config.policy.document import PolicyError
from hotstage.config.policy.names import fold, suggest

TARGETS = ("ttft", "ttft_per_1k_tokens", "tpot", "max_gap", "completion")


# These only group other keys, so they may stay when all of those are commented out. Any other key
# that is left blank is an error: its default could be the opposite of what was meant.
GROUPS = ("classes", "routes", "tenants", "workers", "slo", "batching", "cors")


def _without_blanks(schema: dict[str, Any]) -> None:
    for key, described in schema["properties"].items():
        if key not in GROUPS and "anyOf" in described:
            described["anyOf"] = [form for form in described["anyOf"] if form != {"type": "null"}]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        json_schema_extra=_without_blanks,
    )

    holds_api_keys: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, section: object) -> dict[str, Any]:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        if not isinstance(section, dict):
            raise ValueError(f"expected keys with values, such as `{known[0]}: ...`")
        for key, value in section.items():
            if key in known:
                if value is None and key not in GROUPS:
                    raise PolicyError((key,), "needs a value; give one, or remove the key")
                continue
            if value is None and cls.holds_api_keys:  # As in `{api_key: one, two}`.
                raise ValueError(
                    "has an unknown key with no value (not shown, as it may be an API key); "
                    "put a space after each colon, and [ ] around a list"
                )
            cure = suggest(str(key), known, plural="keys here")
            raise PolicyError((str(key),), f"unknown key; {cure}")
        return dict(section.items())


class ModelSection(Section):
    id: values.Word | None = None
    """A hub id or a folder."""
    revision: values.Word | None = None
    """A branch, tag or commit on the hub."""
    served_name: values.Word | None = None
    """What clients give as `model`."""
    max_context: values.ContextTokens | None = None
    """Prompt plus answer, in tokens."""
    chat_template: values.Text | None = None
    """Jinja source, or a file relative to this one."""
    draft: values.Word | None = None
    """A smaller model with the same tokenizer, for routes with `speculation: draft`."""
    quantization: values.QuantizationChoice | None = None
    """`int8` halves the weights' size, at a small loss in accuracy."""


class EmbeddingsSection(Section):
    id: values.Word
    """A sentence-transformers model: a hub id or a folder."""
    revision: values.Word | None = None
    """A branch, tag or commit on the hub."""
    served_name: values.Word | None = None
    """What clients give as `model`."""
    truncate: values.OptionalFlag = None
    """Cut an input that is too long for the model, rather than refuse it."""


class TensorParallelSection(Section):
    prefill: values.Count | None = None
    decode: values.Count | None = None


def _expand_degree(degree: object) -> object:
    return {"prefill": degree, "decode": degree} if isinstance(degree, str) else degree


class WorkersSection(Section):
    backend: values.BackendChoice | None = None
    """`reference` is plain PyTorch: slower, and not exact."""
    products: values.MatmulChoice | None = None
    """The cuda back end's matrix products. With `cublas`, answers depend on the batch."""
    tensor_parallel: (
        Annotated[
            TensorParallelSection,
            BeforeValidator(
                _expand_degree, json_schema_input_type=TensorParallelSection | values.Count
            ),
        ]
        | None
    ) = None
    """How many GPUs share each layer of a worker: one number, or one for each role."""
    kv_tokens: values.PoolTokens | None = None
    """The size of each worker's KV pool."""
    kv_transport: values.KVTransportChoice | None = None
    """How KV moves between workers. `auto` takes the fastest way for each pair."""
    prefix_cache: values.PrefixCacheChoice | None = None
    """Who may reuse the KV of a prompt or an answer: its own `tenant`, or everyone (`shared`)."""
    scheduling: values.SchedulingChoice | None = None
    """How a worker that both prefills and decodes shares its steps."""


class SloSection(Section):
    ttft: values.Target | None = None
    """Time to the first token, such as 400ms."""
    ttft_per_1k_tokens: values.Target | None = None
    """Added to `ttft` for each 1,000 prompt tokens."""
    tpot: values.Target | None = None
    """Mean time for each output token after the first."""
    max_gap: values.Target | None = None
    """The longest pause between two tokens."""
    completion: values.Target | None = None
    """Time to the last token."""
    percentile: values.Percentile | None = None
    """The share of requests that should meet the targets. It sets the headroom."""


def _expand_no_targets(slo: object) -> object:
    if not isinstance(slo, str):
        return slo
    if fold(slo) != values.NONE:
        raise ValueError("expected `none`, or targets such as `ttft: 400ms`")
    return dict.fromkeys(TARGETS, values.NONE)


SloOrNone = Annotated[
    SloSection,
    BeforeValidator(_expand_no_targets, json_schema_input_type=SloSection | values.NoneKeyword),
]


class BatchingSection(Section):
    max_batch_size: values.CountOrAuto | None = None
    """A cap on the class's sequences in one step."""
    max_batch_tokens: values.CountOrAuto | None = None
    """A cap on the class's tokens in one step."""
    max_wait: values.SecondsOrAuto | None = None
    """How long an otherwise idle worker waits for a fuller step."""
    max_kv_share: values.PoolShare | None = None
    """The most of each worker's KV pool that the class may hold."""
    order: values.OrderChoice | None = None
    """Which of a tenant's waiting prompts goes first."""


class ClassSection(Section):
    slo: SloOrNone | None = None
    """Latency targets. They replace a built-in class's targets whole."""
    batching: BatchingSection | None = None
    """Limits on each worker."""
    min_share: values.TimeShare | None = None
    """The share of a worker's time, over 10 s, that the class is sure to get."""
    max_requests: values.Count | None = None
    """Open requests of the class on a router. More get 429."""
    on_overload: values.OverloadChoice | None = None
    """What becomes of a request that would miss its targets."""


class MatchSection(Section):
    holds_api_keys = True

    endpoint: values.OneOrMore[values.EndpointChoice] = ()
    """The API that was called."""
    header: dict[values.HeaderName, values.OneOrMore[values.LowerWord]] = Field({}, min_length=1)
    """Header names and their values, compared without case."""
    api_key: values.OneOrMore[values.KeyDigest] = ()
    """The bearer key: plain, sha256:HEX or env:NAME."""
    tenant: values.OneOrMore[values.TenantName] = ()
    """The caller's tenant."""
    service_tier: values.OneOrMore[values.LowerWord] = ()
    """The request's `service_tier`."""
    stream: values.OptionalFlag = None
    """Whether the answer is streamed."""
    min_prompt_tokens: values.CountFromZero = 0
    """The shortest prompt that matches."""
    max_prompt_tokens: values.OptionalCount = None
    """The longest prompt that matches."""


def _expand_all(match: object) -> object:
    if isinstance(match, str) and fold(match) == "all":
        return {}
    if not isinstance(match, dict) or not match:
        raise ValueError("expected `all`, or conditions such as `header: {x-app: voice}`")
    return match


_Conditions = Annotated[MatchSection, Field(json_schema_extra={"minProperties": 1})]
MatchOrAll = Annotated[
    MatchSection,
    BeforeValidator(_expand_all, json_schema_input_type=_Conditions | values.AllKeyword),
]


class RouteSection(Section):
    name: values.Name
    """The route's base URL is /routes/NAME/v1."""
    match: MatchOrAll | None = None
    """Conditions that must all hold, or `all`. Left out, only the route's URL leads here."""
    traffic_class: values.Word | None = Field(default=None, alias="class")
    """The class that serves it; `interactive` if left out."""
    slo: SloOrNone | None = None
    """Overrides the class's targets key by key; `none` removes one."""
    max_output_tokens: values.Count | None = None
    """Lowers a request's `max_tokens` to this."""
    speculation: values.SpeculationChoice | None = None
    """Guess tokens by `lookup` in the text so far, or with `model.draft`. No answer changes."""
    on_overload: values.OverloadChoice | None = None
    """What becomes of a request that would miss its targets."""


class TenantSection(Section):
    holds_api_keys = True

    weight: values.Weight | None = None
    """Its share of a busy class, relative to other tenants; 1 if left out."""
    api_keys: values.OneOrMore[values.KeyDigest] | None = None
    """Bearer keys: plain, sha256:HEX or env:NAME. Once any tenant has one, callers need one."""
    max_class: values.Word | None = None
    """The most urgent class that it may use."""
    tokens_per_minute: values.Count | None = None
    """Prompt and output tokens. Beyond this rate its requests get 429."""
    max_storage: values.Size | None = None
    """The most that its files and results may take, in place of the policy's `max_storage`."""


def _expand_one(origins: object) -> object:
    return [origins] if isinstance(origins, str) else origins


class CorsSection(Section):
    origins: Annotated[
        list[values.Origin],
        BeforeValidator(_expand_one, json_schema_input_type=list[values.Origin] | values.Origin),
    ]
    """The sites whose pages may call, such as https://app.example.com; "*" is every site."""


def _expand_id(model: object) -> object:
    return {"id": model} if isinstance(model, str) else model


ModelOrId = Annotated[
    ModelSection, BeforeValidator(_expand_id, json_schema_input_type=ModelSection | values.Word)
]


EmbeddingsOrId = Annotated[
    EmbeddingsSection,
    BeforeValidator(_expand_id, json_schema_input_type=EmbeddingsSection | values.Word),
]


class PolicyFile(Section):
    """A Hotstage policy: the model, latency targets, routes and tenants."""

    model: ModelOrId | None = None
    """A hub id or a folder, or the model's settings."""
    classes: dict[values.Name, ClassSection | None] | None = None
    """Kinds of traffic. `interactive` and `batch` are built in; others rank between them."""
    routes: list[RouteSection] | None = None
    """The first route that matches a request serves it."""
    tenants: dict[values.TenantName, TenantSection | None] | None = None
    """Callers who share each class fairly."""
    workers: WorkersSection | None = None
    """Settings of every worker."""
    embeddings: EmbeddingsOrId | None = None
    """The model behind /v1/embeddings: a hub id or a folder, or its settings."""
    store: values.RedisUrl | None = None
    """Keeps files and batches in Redis, not SQLite: redis://HOST:PORT/DATABASE or env:NAME."""
    max_storage: values.Size | None = None
    """The most that each tenant's files and results may take; 5GB if left out."""
    cors: CorsSection | None = None
    """Which web pages may call. Any other site's get 403."""
