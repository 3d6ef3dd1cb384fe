"""A client for Hotstage's gRPC port."""

from collections.abc import AsyncGenerator
from typing import Any, Self
from urllib.parse import urlsplit

import grpc

from hotstage.client import RefusedError, key_headers
from hotstage.protos.inference_pb2 import GenerateRequest, Message
from hotstage.protos.inference_pb2_grpc import InferenceStub
from hotstage.tools.load.calls import Call
from hotstage.tools.load.server import (
    REPLY_TIMEOUT_S,
    StreamEvent,
    UnreachableError,
    Usage,
    messages_of,
)

SCHEMES = ("grpc", "grpcs")


class GrpcServer:
    def __init__(self, url: str) -> None:
        self.model: str | None = None
        self.template_tokens = 0
        self._key = list(key_headers().items())
        parts = urlsplit(url)
        if parts.scheme == "grpcs":
            self._channel = grpc.aio.secure_channel(parts.netloc, grpc.ssl_channel_credentials())
        else:
            self._channel = grpc.aio.insecure_channel(parts.netloc)
        self._stub: Any = InferenceStub(self._channel)  # Its types are for blocking channels.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._channel.close()

    async def status(self) -> None:
        """Returns None, since only the HTTP port has a status page."""

    async def stream(self, call: Call, salt: str) -> AsyncGenerator[StreamEvent | Usage]:
        messages = messages_of(call, self.template_tokens, salt)
        request = GenerateRequest(
            model=self.model,
            messages=[Message(role=one["role"], content=one["content"]) for one in messages],
            max_tokens=call.output_tokens,
            ignore_eos=True,
            temperature=0,
        )
        tenant = call.tenant.encode("unicode_escape").decode()  # Metadata is ASCII.
        metadata = (*self._key, ("x-route", call.route), ("x-tenant", tenant))
        responses = self._stub.GenerateStream(request, metadata=metadata, timeout=REPLY_TIMEOUT_S)
        try:
            async for response in responses:
                for choice in response.choices:
                    yield StreamEvent(
                        bool(choice.text or choice.reasoning), bool(choice.finish_reason)
                    )
                if response.HasField("usage"):
                    yield Usage(response.usage.prompt_tokens, response.usage.completion_tokens)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise RefusedError(str(error.details()).encode(), status=429) from None
            raise UnreachableError(error.details()) from None
        finally:
            responses.cancel()
