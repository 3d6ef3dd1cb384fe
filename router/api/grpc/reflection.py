"""The standard reflection service, with its reads bounded as health's are."""

from collections.abc import AsyncIterator
from typing import Any

from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from hotstage.router.api.grpc.receiving import KeylessReceiver


class ReflectionService:
    def __init__(self, service_names: list[str]) -> None:
        self._standard: Any = reflection.aio.ReflectionServicer(service_names)
        self._receiver = KeylessReceiver()

    async def ServerReflectionInfo(self, context: Any) -> None:
        async for response in self._standard.ServerReflectionInfo(self._requests(context), context):
            await context.write(response)

    async def _requests(self, context: Any) -> AsyncIterator[ServerReflectionRequest]:
        while (request := await self._receiver.read(context, ServerReflectionRequest)) is not None:
            yield request
