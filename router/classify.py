"""Finds a request's tenant and its route."""

from collections.abc import Mapping
from dataclasses import dataclass

from hotstage.policy.names import ANONYMOUS, MAX_NAME_CHARACTERS, fold, key_digest, suggest
from hotstage.policy.types import BATCH, CLASS_HEADER, INTERACTIVE, Endpoint, Match, Policy, Route
from hotstage.router.request import ApiError

TENANT_HEADER = "x-tenant"
# In capitals, because every other tenant's name is in lower case: no header can claim this one.
UNLISTED_KEY_PREFIX = "KEY-"
UNLISTED_KEY_DIGITS = 12


@dataclass(frozen=True, slots=True, kw_only=True)
class Envelope:
    """What is known of a request before its prompt is read."""

    endpoint: Endpoint
    headers: Mapping[str, str]  # Names are in lower case.
    route_name: str | None  # From a URL under /routes/.
    service_tier: str | None
    stream: bool


class Classifier:
    def __init__(self, policy: Policy) -> None:
        self._routes = {fold(route.name): route for route in policy.all_routes()}
        self._class_routes = {fold(name): self._routes[fold(name)] for name in policy.classes}
        self._matched = [(route.match, route) for route in policy.routes if route.match is not None]
        self._routes_need_key = any(match.key_digests for match, _ in self._matched)
        self._key_owners = {
            digest: name for name, tenant in policy.tenants.items() for digest in tenant.key_digests
        }
        self._tenants_with_keys = set(self._key_owners.values())

    def tenant(self, envelope: Envelope) -> str:
        digest = _bearer_digest(envelope)
        if digest in self._key_owners:
            return self._key_owners[digest]
        claimed = _header(envelope, TENANT_HEADER)[:MAX_NAME_CHARACTERS]
        if claimed and claimed not in self._tenants_with_keys:
            return claimed
        if digest is not None:
            return UNLISTED_KEY_PREFIX + digest[:UNLISTED_KEY_DIGITS]
        return ANONYMOUS

    def route(self, envelope: Envelope, tenant: str, prompt_tokens: int) -> Route:
        digest = _bearer_digest(envelope) if self._routes_need_key else None
        if envelope.route_name is not None:
            return self._named_route(envelope.route_name, tenant, digest)
        for match, route in self._matched:
            if _fits_caller(match, tenant, digest) and _fits_call(match, envelope, prompt_tokens):
                return route
        if _service_tier(envelope) == "flex":
            return self._class_routes[BATCH]
        named = fold(_header(envelope, CLASS_HEADER))
        return self._class_routes.get(named, self._class_routes[INTERACTIVE])

    def known_route(self, name: str) -> Route:
        route = self._routes.get(fold(name))
        if route is None:
            name = name[:MAX_NAME_CHARACTERS]
            known = [route.name for route in self._routes.values()]
            message = f"There is no route {name!r}; {suggest(name, known, plural='routes')}"
            raise ApiError(message, status=404, code="route_not_found")
        return route

    def _named_route(self, name: str, tenant: str, digest: str | None) -> Route:
        route = self.known_route(name)
        if route.match is not None and not _fits_caller(route.match, tenant, digest):
            message = (
                f"The route {route.name!r} is kept for certain API keys or tenants. "
                "Call as one of them, or use /v1."
            )
            raise ApiError(message, status=403, code="route_forbidden")
        return route


def _fits_caller(match: Match, tenant: str, digest: str | None) -> bool:
    if match.key_digests and digest not in match.key_digests:
        return False
    return not match.tenants or tenant in match.tenants


def _fits_call(match: Match, envelope: Envelope, prompt_tokens: int) -> bool:
    if match.endpoints and envelope.endpoint not in match.endpoints:
        return False
    if match.service_tiers and _service_tier(envelope) not in match.service_tiers:
        return False
    if match.stream is not None and envelope.stream != match.stream:
        return False
    if prompt_tokens < match.min_prompt_tokens:
        return False
    if match.max_prompt_tokens is not None and prompt_tokens > match.max_prompt_tokens:
        return False
    return all(_header(envelope, name) in wanted for name, wanted in match.headers.items())


def _header(envelope: Envelope, name: str) -> str:
    return envelope.headers.get(name, "").strip().lower()


def _service_tier(envelope: Envelope) -> str:
    return (envelope.service_tier or "").lower()


def _bearer_digest(envelope: Envelope) -> str | None:
    match envelope.headers.get("authorization", "").split(maxsplit=1):
        case [scheme, key] if scheme.lower() == "bearer":
            return key_digest(key.strip())
    return None
