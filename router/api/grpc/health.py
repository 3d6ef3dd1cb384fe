"""The standard health service. Like /health, it says whether a request can be served."""

import asyncio
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from hotstage.router.api.grpc.inference import SERVICE_NAME
from hotstage.router.api.grpc.receiving import KeylessReceiver
from hotstage.router.runtime.service import Router

WATCH_INTERVAL_S = 0.25
MAX_WATCHES = 1024
# A check that cannot be read at once is taken to ask about the whole server, as most do.
WHOLE_SERVER = HealthCheckRequest()
UNKNOWN = HealthCheckResponse(status="SERVICE_UNKNOWN")


class HealthService:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._receiver = KeylessReceiver()
        self._watches = asyncio.Semaphore(MAX_WATCHES)

    async def Check(self, context: Any) -> HealthCheckResponse:
        health = self._health(await self._receiver.read(context, HealthCheckRequest, WHOLE_SERVER))
        if health == UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"The service is {SERVICE_NAME}.")
        return health

    async def Watch(self, context: Any) -> None:
        if self._watches.locked():
            message = f"{MAX_WATCHES:,} callers are watching already. Call Check instead."
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        async with self._watches:
            request = await self._receiver.read(context, HealthCheckRequest, WHOLE_SERVER)
            told = None
            while True:
                if (health := self._health(request)) != told:
                    await context.write(health)
                    told = health
                await asyncio.sleep(WATCH_INTERVAL_S)

    def _health(self, request: HealthCheckRequest | None) -> HealthCheckResponse:
        if request is None or request.service not in ("", SERVICE_NAME):
            return UNKNOWN
        return HealthCheckResponse(status="NOT_SERVING" if self._router.outage else "SERVING")
