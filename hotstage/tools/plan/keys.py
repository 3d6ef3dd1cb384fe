"""What a plan makes of each key of a policy. A key that is not listed here is named as unused."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from hotstage.config.policy.types import Model, Policy, Route, Tenant, Workers
from hotstage.errors import SetupError
from hotstage.tools.plan.options import Options
from hotstage.tools.plan.profile import Profile

SIMULATED = {
    "classes",
    "model.max_context",
    *("routes.name", "routes.traffic_class", "routes.slo"),
    *("routes.max_output_tokens", "routes.on_overload"),
    "tenants.weight",
    *("workers.kv_tokens", "workers.prefix_cache", "workers.scheduling"),
}
# These change no request's cost, as a trace gives lengths in tokens.
WITHOUT_EFFECT = {
    *("store", "max_storage_bytes", "cors_origins"),
    *("model.served_name", "model.chat_template"),
    *("tenants.key_digests", "tenants.max_storage_bytes"),
}
NOT_SIMULATED = "it is not simulated"
IN_THE_PROFILE = "the profile's step times and KV pools are taken as they are"
REASONS = {
    "model.id": "the model is that of --profile or --model",
    "model.revision": "the model is that of --profile or --model",
    "model.quantization": f"{IN_THE_PROFILE}; an estimate with --model follows it",
    "workers.backend": IN_THE_PROFILE,
    "workers.products": IN_THE_PROFILE,
    "workers.kv_transport": "the link's speed is the profile's",
    "workers.tensor_parallel": "the degrees come from --tensor-parallel or the search",
    "routes.match": "a request takes the route that the trace gives it, or else --route",
}


def unused_keys(policy: Policy, options: Options) -> dict[str, str]:
    """The keys that the policy sets and that could change the answer, each with the reason."""
    used = SIMULATED | WITHOUT_EFFECT
    if options.model:
        used.add("model.quantization")
    if options.model == policy.model.id:
        used |= {"model.id", "model.revision"}
    return {key: REASONS.get(key, NOT_SIMULATED) for key in _set_keys(policy) if key not in used}


def without_speculation(policy: Policy) -> Policy:
    """Made-up tokens say nothing about how often a guess would be right."""
    return replace(policy, routes=tuple(replace(r, speculation="none") for r in policy.routes))


def with_the_policys_pools(profile: Profile, policy: Policy) -> Profile:
    """Keeps the kinds of worker that would start under the policy, with the pool that it asks."""
    asked_tokens = policy.workers.kv_tokens
    least_tokens = max(asked_tokens or 0, policy.model.max_context or 0)
    kinds = [
        replace(kind, kv_tokens=asked_tokens or kind.kv_tokens)
        for kind in profile.workers
        if min(asked_tokens or kind.kv_tokens, kind.kv_tokens) >= least_tokens
    ]
    if not kinds:
        most_tokens = min(max(k.kv_tokens for k in profile.workers), asked_tokens or least_tokens)
        key = "workers.kv_tokens" if asked_tokens == least_tokens else "model.max_context"
        raise SetupError(
            f"{key} is {least_tokens:,}, but the largest KV pool holds {most_tokens:,} tokens, so "
            "no worker would start. Lower it, or plan for larger workers."
        )
    return replace(profile, workers=kinds)


def _set_keys(policy: Policy) -> Iterator[str]:
    sections: dict[str, tuple[Any, list[Any]]] = {
        "model": (Model(), [policy.model]),
        "workers": (Workers(), [policy.workers]),
        "routes": (Route(name=""), list(policy.routes)),
        "tenants": (Tenant(), list(policy.tenants.values())),
    }
    yield from (name for name in _changed(policy, Policy()) if name not in sections)
    for section, (default, values) in sections.items():
        for value in values:
            yield from (f"{section}.{name}" for name in _changed(value, default))


def _changed(value: Any, default: Any) -> list[str]:
    return [f.name for f in fields(value) if getattr(value, f.name) != getattr(default, f.name)]
