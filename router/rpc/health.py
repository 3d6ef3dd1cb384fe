"""The standard health service. Like /health, it says whether a request can be served."""

import asyncio
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthServicer

from hotstage.router.loop import Router
from hotstage.router.rpc.inference import SERVICE_NAME

WATCH_INTERVAL_S = 0.25
UNKNOWN = HealthCheckResponse(status="SERVICE_UNKNOWN")


class HealthService(HealthServicer):
    def __init__(self, router: Router) -> None:
        self._router = router

    async def Check(self, request: HealthCheckRequest, context: Any) -> HealthCheckResponse:
        health = self._health(request.service)
        if health == UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"The service is {SERVICE_NAME}.")
        return health

    async def Watch(self, request: HealthCheckRequest, context: Any) -> None:
        told = None
        while True:
            if (health := self._health(request.service)) != told:
                await context.write(health)
                told = health
            await asyncio.sleep(WATCH_INTERVAL_S)

    def _health(self, service: str) -> HealthCheckResponse:
        if service not in ("", SERVICE_NAME):
            return UNKNOWN
        return HealthCheckResponse(status="NOT_SERVING" if self._router.outage else "SERVING")
