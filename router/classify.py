"""Finds a request's tenant and its route."""

from collections.abc import Mapping
from dataclasses import dataclass

from hotstage.policy.types import Endpoint, Policy, Route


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
        raise NotImplementedError

    def tenant(self, envelope: Envelope) -> str:
        raise NotImplementedError

    def route(self, envelope: Envelope, tenant: str, prompt_tokens: int) -> Route:
        raise NotImplementedError
