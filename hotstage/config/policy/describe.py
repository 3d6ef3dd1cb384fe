"""Puts a loaded policy into words, for `hotstage check`."""

import math
import re

from hotstage.config.policy.document import printable
from hotstage.config.policy.names import ANONYMOUS, without_secrets
from hotstage.config.policy.types import (
    BATCH,
    CLASS_HEADER,
    INTERACTIVE,
    EmbeddingModel,
    Match,
    Policy,
    Route,
    Slo,
    Tenant,
    TrafficClass,
)

SECRET_HEADER = re.compile("authorization|cookie|key|secret|token")
ON_OVERLOAD = {
    "refuse": "refuse (429)",
    "demote": f"demote (to the route {BATCH})",
    "queue": "queue",
}


def describe(policy: Policy) -> str:
    lines = ["Model and workers", *_rows(_start_up(policy), indent=2)]

    lines += ["", "Routes (the first match wins)"]
    for route in policy.all_routes():
        lines += [f"  {route.name}", *_rows(_route(route, policy))]

    lines += ["", "Classes (the most urgent first)"]
    for name, traffic_class in policy.classes.items():
        lines += [f"  {name}", *_rows(_limits(traffic_class))]

    if policy.tenants:
        tenants = {name: _tenant(tenant) for name, tenant in policy.tenants.items()}
        lines += ["", f"Tenants ({_admission(policy)})", *_rows(tenants, indent=2)]
    if policy.cors_origins:
        lines += ["", "Web pages that may call", *(f"  {one}" for one in policy.cors_origins)]
    return "\n".join(map(printable, lines))


def _rows(rows: dict[str, str], indent: int = 4) -> list[str]:
    return [f"{' ' * indent + label:<22} {value}" for label, value in rows.items()]


def _start_up(policy: Policy) -> dict[str, str]:
    model, workers = policy.model, policy.workers
    template, degrees = model.chat_template, workers.tensor_parallel
    rows = {
        "model": model.id,
        "revision": model.revision,
        "served_name": model.served_name,
        "max_context": model.max_context,
        "chat_template": template and f"{len(template)} characters",
        "draft": model.draft,
        "quantization": model.quantization,
        "backend": workers.backend,
        "products": workers.products,
        "tensor_parallel": f"prefill {degrees.prefill} and decode {degrees.decode}",
        "kv_tokens": workers.kv_tokens,
        "kv_transport": workers.kv_transport,
        "prefix_cache": workers.prefix_cache,
        "scheduling": workers.scheduling,
        "embeddings": _embeddings(policy.embeddings),
        "store": policy.store and without_secrets(policy.store),
        "max_storage": f"{_size(policy.max_storage_bytes)} for each tenant",
    }
    return {key: str(value) for key, value in rows.items() if value is not None}


def _embeddings(model: EmbeddingModel | None) -> str | None:
    if model is None:
        return None
    revision = f" at {model.revision}" if model.revision else ""
    name = f" as {model.served_name}" if model.served_name else ""
    return f"{model.id}{revision}{name}; long inputs are {'cut' if model.truncate else 'refused'}"


def _route(route: Route, policy: Policy) -> dict[str, str]:
    if route.name in policy.classes and not _is_hidden_by_catch_all(route.name, policy):
        conditions = _class_conditions(route.name)
    else:
        conditions = _conditions(route.match)
    return {
        "url": f"/routes/{route.name}/v1",
        "match": conditions,
        "class": route.traffic_class,
        "slo": _targets(route.slo),
        "max_output_tokens": str(route.max_output_tokens or "no cap"),
        "speculation": route.speculation,
        "on_overload": ON_OVERLOAD[route.on_overload],
    }


def _is_hidden_by_catch_all(class_name: str, policy: Policy) -> bool:
    """A route that matches all still leaves a less urgent class the requests that ask for it."""
    ranks = list(policy.classes)
    return any(
        route.match == Match() and ranks.index(route.traffic_class) >= ranks.index(class_name)
        for route in policy.routes
    )


def _class_conditions(name: str) -> str:
    if name == INTERACTIVE:
        return "whatever no other route takes"
    tier = "endpoint is embeddings, or service_tier is flex, or " if name == BATCH else ""
    return f"{tier}header {CLASS_HEADER} is {name}"


def _conditions(match: Match | None) -> str:
    if match is None:
        return "only by its URL"
    choices = {
        "endpoint": match.endpoints,
        **{f"header {name}": _shown(name, wanted) for name, wanted in match.headers.items()},
        "tenant": match.tenants,
        "service_tier": match.service_tiers,
    }
    conditions = [f"{key} is {' or '.join(wanted)}" for key, wanted in choices.items() if wanted]
    if match.key_digests:
        conditions.append(f"api_key is listed ({_key_count(match.key_digests)})")
    if match.stream is not None:
        conditions.append("streamed" if match.stream else "not streamed")
    if match.min_prompt_tokens:
        conditions.append(f"prompt of at least {match.min_prompt_tokens} tokens")
    if match.max_prompt_tokens is not None:
        conditions.append(f"prompt of at most {match.max_prompt_tokens} tokens")
    return ", and ".join(conditions) or "all"


def _shown(header: str, wanted: tuple[str, ...]) -> tuple[str, ...]:
    return ("(hidden)",) if SECRET_HEADER.search(header) else wanted


def _targets(slo: Slo) -> str:
    targets = []
    if math.isfinite(slo.ttft_s):
        first_token = f"ttft {_duration(slo.ttft_s)}"
        if slo.ttft_per_1k_tokens_s:
            first_token += f" + {_duration(slo.ttft_per_1k_tokens_s)} per 1,000 prompt tokens"
        targets.append(first_token)
    others = {"tpot": slo.tpot_s, "max_gap": slo.max_gap_s, "completion": slo.completion_s}
    targets += [f"{key} {_duration(value)}" for key, value in others.items() if value < math.inf]
    if not targets:
        return "none"
    return ", ".join([*targets, f"percentile {slo.percentile:g}"])


def _limits(traffic_class: TrafficClass) -> dict[str, str]:
    batching = traffic_class.batching
    return {
        "max_batch_size": str(batching.max_batch_size or "auto"),
        "max_batch_tokens": str(batching.max_batch_tokens or "auto"),
        "max_wait": "auto" if batching.max_wait_s is None else _duration(batching.max_wait_s),
        "max_kv_share": f"{batching.max_kv_share * 100:g}%",
        "order": batching.order,
        "min_share": f"{traffic_class.min_share * 100:g}%",
        "max_requests": str(traffic_class.max_requests),
    }


def _admission(policy: Policy) -> str:
    if not policy.has_keys:
        return "no key is needed"
    if policy.admits_anonymous:
        return f"a caller without a listed key is {ANONYMOUS}"
    return "a caller without a listed key gets 401"


def _tenant(tenant: Tenant) -> str:
    terms = [f"weight {tenant.weight:g}", _key_count(tenant.key_digests)]
    if tenant.max_class != INTERACTIVE:
        terms.append(f"class {tenant.max_class} at most")
    if tenant.tokens_per_minute:
        terms.append(f"{tenant.tokens_per_minute} tokens a minute")
    if tenant.max_storage_bytes:
        terms.append(f"{_size(tenant.max_storage_bytes)} stored")
    return ", ".join(terms)


def _key_count(digests: tuple[str, ...]) -> str:
    return "1 key" if len(digests) == 1 else f"{len(digests) or 'no'} keys"


def _size(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:g}GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:g}MB"


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:g}ms"
    if seconds % 3600 == 0:
        return f"{seconds / 3600:g}h"
    if seconds % 60 == 0:
        return f"{seconds / 60:g}m"
    return f"{seconds:g}s"
