"""Holds each tenant to its `tokens_per_minute`.

A tenant's allowance refills evenly, up to a minute's worth. A request is let in while any is
left, and may overdraw it, since nobody knows how long an answer will be.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from hotstage.policy.types import Policy
from hotstage.router.outcome import Outcome
from hotstage.router.request import ApiError, Request

MINUTE_S = 60


@dataclass(slots=True)
class _Allowance:
    per_minute: int
    tokens: float
    counted_at: float

    def refill(self, now: float) -> None:
        earned = (now - self.counted_at) * self.per_minute / MINUTE_S
        self.tokens = min(self.tokens + earned, self.per_minute)
        self.counted_at = now


class TokenRates:
    def __init__(self, policy: Policy, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._allowances: dict[str, _Allowance] = {}
        self.untold: Counter[str] = Counter()  # Tokens spent that other routers do not know of.
        self.follow(policy)

    def follow(self, policy: Policy) -> None:
        """An edit forgives no debt."""
        allowances = {}
        for name, tenant in policy.tenants.items():
            if rate := tenant.tokens_per_minute:
                earlier = self._allowance(name)
                allowances[name] = _Allowance(
                    rate, earlier.tokens if earlier else rate, self._clock()
                )
        self._allowances = allowances

    def admit(self, tenant: str, prompt_tokens: int) -> None:
        allowance = self._allowance(tenant)
        if allowance is None:
            return
        if allowance.tokens < 1:
            wait_s = math.ceil((1 - allowance.tokens) * MINUTE_S / allowance.per_minute)
            raise ApiError(
                f"You are over your rate of {allowance.per_minute} tokens a minute. "
                f"Try again in {wait_s} s.",
                status=429,
                code="rate_limit_exceeded",
                retry_after_s=wait_s,
            )
        self._spend(tenant, prompt_tokens)

    def spare_tokens(self, tenant: str) -> float:
        """What its batches may use. They leave half, or they would lock out its other calls."""
        allowance = self._allowance(tenant)
        return allowance.tokens - allowance.per_minute / 2 if allowance else math.inf

    def charge(self, request: Request) -> None:
        """For the prompt of one request in a call that has been let in."""
        self._spend(request.tenant, _own_prompt_tokens(request))

    def settle(self, outcome: Outcome) -> None:
        """Charges for the answer, or gives back the prompt of a request that never ran."""
        refund = 0 if outcome.workers else _own_prompt_tokens(outcome.request)
        self._spend(outcome.request.tenant, outcome.output_tokens - refund)

    def deduct(self, tenant: str, tokens: int) -> None:
        """Without telling the other routers."""
        if allowance := self._allowance(tenant):
            allowance.tokens -= tokens

    def levels(self) -> dict[str, float]:
        return {name: one.tokens for name in self._allowances if (one := self._allowance(name))}

    def lower_to(self, tenant: str, level: float) -> None:
        if allowance := self._allowance(tenant):
            allowance.tokens = min(allowance.tokens, level)

    def _spend(self, tenant: str, tokens: int) -> None:
        if tenant in self._allowances:
            self.deduct(tenant, tokens)
            self.untold[tenant] += tokens

    def _allowance(self, tenant: str) -> _Allowance | None:
        allowance = self._allowances.get(tenant)
        if allowance:
            allowance.refill(self._clock())
        return allowance


def _own_prompt_tokens(request: Request) -> int:
    """Choices that share a prompt pay for it once."""
    return 0 if request.follows_a_sibling else len(request.prompt_ids)
