"""Connects the router's core to its callers and its workers: the one path of every request."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator

from hotstage.policy.types import Policy
from hotstage.router.classify import Envelope
from hotstage.router.core import RouterCore
from hotstage.router.events import (
    Abandoned,
    Ended,
    Event,
    Failed,
    Output,
    PolicyEdited,
    Send,
    Submitted,
    Warn,
)
from hotstage.router.generation import Generation
from hotstage.router.intake import Intake
from hotstage.router.links import Links
from hotstage.router.metrics import Metrics
from hotstage.router.prompts import Body
from hotstage.router.rates import TokenRates
from hotstage.router.request_log import RequestLog
from hotstage.settings import ClusterSettings

log = logging.getLogger(__name__)


class Router:
    def __init__(self, settings: ClusterSettings) -> None:
        self.settings = settings
        self.core = RouterCore(settings.policy, settings.placement)
        self.links = Links(self._dispatch)
        self.intake = Intake(settings)
        self.metrics = Metrics(self.core)
        self.rates = TokenRates(settings.policy)
        self.refused_edit: str | None = None  # Why the policy file is not the policy in force.
        self._request_log = RequestLog(settings.request_log) if settings.request_log else None
        self._generations: dict[str, Generation] = {}

    @contextlib.asynccontextmanager
    async def generate(self, body: Body, envelope: Envelope) -> AsyncIterator[Generation]:
        """Start a call. Leaving the block, for any reason, stops it and frees its KV."""
        call = await self.intake.prepare(body, envelope, arrived_at=time.monotonic())
        self.rates.admit(call.requests[0].tenant, prompt_tokens=0)
        generation = Generation(call)
        with contextlib.ExitStack() as submitted:
            for request in call.requests:
                self._generations[request.id] = generation
                submitted.callback(self._forget, request.id)
                self.rates.charge(request)
                self._dispatch(Submitted(request))
                if generation.error:
                    raise generation.error
            generation.traffic_class = self.core.entries[generation.id].route.traffic_class
            yield generation

    def apply_policy(self, policy: Policy) -> None:
        """Open requests keep their routes and targets."""
        self.intake.follow(policy)
        self.rates.follow(policy)
        self._dispatch(PolicyEdited(policy))
        self.refused_edit = None
        log.warning("The edited policy is in force.")

    def refuse_edit(self, reason: str) -> None:
        self.refused_edit = reason
        log.warning("The policy stays as it was. %s", reason)

    def _forget(self, request_id: str) -> None:
        self._dispatch(Abandoned(request_id))
        del self._generations[request_id]

    def _dispatch(self, event: Event) -> None:
        for action in self.core.handle(event, time.monotonic()):
            match action:
                case Output():
                    self._generations[action.request_id].deliver(action)
                case Send():
                    self.links.send(action)
                case Failed(request_id, error):
                    self._generations[request_id].fail(error)
                case Ended(outcome):
                    self.rates.settle(outcome)
                    self.metrics.record(outcome)
                    if self._request_log:
                        self._request_log.write(outcome)
                case Warn(message):
                    log.warning("%s", message)
