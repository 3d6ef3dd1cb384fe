"""The Inference service. Each call takes the path of its HTTP twin."""

import asyncio
import contextlib
import functools
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Generic

import grpc

from hotstage.protos import inference_pb2 as pb
from hotstage.router import Json
from hotstage.router.api.errors import (
    forget_request,
    headers_of,
    our_fault,
    receipt_headers,
)
from hotstage.router.api.grpc.bodies import (
    detokenize_body,
    embeddings_body,
    generation_body,
    tokenize_body,
)
from hotstage.router.api.grpc.receiving import AnyMessage, Receiver
from hotstage.router.api.grpc.responses import embed_response, generate_response
from hotstage.router.api.limits import AnyBody
from hotstage.router.api.openai.endpoints import reply_to
from hotstage.router.api.openai.schemas.chat import ChatBody
from hotstage.router.api.openai.schemas.completions import CompletionBody
from hotstage.router.errors import ApiError, ErrorKind
from hotstage.router.processing.preprocessor import envelope_of
from hotstage.router.runtime.classify import Envelope
from hotstage.router.runtime.embeddings import Embeddings, embeddings_envelope
from hotstage.router.runtime.memory import Hold
from hotstage.router.runtime.service import Router

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"]
SERVICE_NAME = SERVICE.full_name
ROUTE_KEY = "x-route"
STALL_LIMIT_S = 60.0
OUR_NAMES = {"response_format": "json_schema", "top_logprobs": "logprobs"}
STATUS_CODES = {
    ErrorKind.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    ErrorKind.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    ErrorKind.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    ErrorKind.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    ErrorKind.TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
    ErrorKind.TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    ErrorKind.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    ErrorKind.INTERNAL: grpc.StatusCode.INTERNAL,
    ErrorKind.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}

Method = Callable[["InferenceService", Any], Awaitable[Any]]


@dataclass(frozen=True, slots=True)
class _Received(Generic[AnyBody]):
    body: AnyBody
    metadata: dict[str, str]  # The entries that are text.
    hold: Hold


def _with_statuses(method: Method) -> Method:
    """Turns a method's errors into gRPC's statuses."""

    async def serve(service: "InferenceService", context: Any) -> Any:
        try:
            return await method(service, context)
        except ApiError as error:
            refusal = error
        except grpc.aio.BaseError:
            raise  # The call has ended already.
        except Exception as error:
            refusal = our_fault(error, "A gRPC call")
        forget_request(refusal)
        return await _refuse(context, refusal)

    return serve


class InferenceService:
    def __init__(self, router: Router, embeddings: Embeddings) -> None:
        self._router = router
        self._embeddings = embeddings
        self._receiver = Receiver()

    @_with_statuses
    async def Generate(self, context: Any) -> pb.GenerateResponse:
        check = functools.partial(generation_body, stream=False)
        async with self._serving(context, pb.GenerateRequest, check) as call:
            async with self._router.generate(call.body, _envelope(call, context)) as generation:
                call.hold.excuse(generation.prompt_tokens)
                reply = await reply_to(self._router, call.body, generation).whole()
            # Only now, because a client does not retry a call whose metadata has come.
            await context.send_initial_metadata(tuple(receipt_headers(generation.receipt).items()))
            return await asyncio.to_thread(generate_response, reply)

    @_with_statuses
    async def GenerateStream(self, context: Any) -> None:
        # Writing, rather than yielding, lets a cancelled call unwind this block at once.
        check = functools.partial(generation_body, stream=True)
        async with (
            self._serving(context, pb.GenerateRequest, check) as call,
            self._router.generate(call.body, _envelope(call, context)) as generation,
        ):
            call.hold.excuse(generation.prompt_tokens)
            await context.send_initial_metadata(tuple(receipt_headers(generation.receipt).items()))
            reply = reply_to(self._router, call.body, generation)
            while outputs := await generation.read():
                for output in outputs:
                    for chunk in reply.chunks(output):
                        await _write(context, chunk)
            await _write(context, reply.usage_chunk())

    @_with_statuses
    async def Embed(self, context: Any) -> pb.EmbedResponse:
        async with self._serving(context, pb.EmbedRequest, embeddings_body) as call:
            envelope = embeddings_envelope(call.metadata, call.metadata.get(ROUTE_KEY))
            embedded = await self._embeddings.embed(call.body, envelope, call.hold)
            await context.send_initial_metadata(tuple(receipt_headers(embedded.receipt).items()))
            return await asyncio.to_thread(embed_response, embedded)

    @_with_statuses
    async def Tokenize(self, context: Any) -> pb.TokenizeResponse:
        async with self._serving(context, pb.TokenizeRequest, tokenize_body) as call:
            tokens = await self._router.preprocessor.tokenize(call.body, call.metadata)
            context_tokens = self._router.settings.max_context
            return pb.TokenizeResponse(tokens=tokens, max_model_len=context_tokens)

    @_with_statuses
    async def Detokenize(self, context: Any) -> pb.DetokenizeResponse:
        async with self._serving(context, pb.DetokenizeRequest, detokenize_body) as call:
            prompt = await self._router.preprocessor.detokenize(call.body, call.metadata)
            return pb.DetokenizeResponse(prompt=prompt)

    @contextlib.asynccontextmanager
    async def _serving(
        self, context: Any, kind: type[AnyMessage], check: Callable[[AnyMessage], AnyBody]
    ) -> AsyncIterator[_Received[AnyBody]]:
        """Checks the key, and only then reads the request."""
        metadata = {k: v for k, v in context.invocation_metadata() if isinstance(v, str)}
        tenant = self._router.classifier.caller(metadata)
        with self._router.memory.holding(tenant) as hold:
            body = await self._receiver.read(context, kind, check, hold)
            yield _Received(body, metadata, hold)


def _envelope(call: _Received[ChatBody | CompletionBody], context: Any) -> Envelope:
    envelope = envelope_of(call.body, call.metadata, call.metadata.get(ROUTE_KEY))
    remaining_s = context.time_remaining()
    return replace(envelope, timeout_s=math.inf if remaining_s is None else remaining_s)


async def _write(context: Any, chunk: Json) -> None:
    try:
        async with asyncio.timeout(STALL_LIMIT_S):
            await context.write(generate_response(chunk))
    except TimeoutError:
        raise ApiError(f"Nothing was read for {STALL_LIMIT_S:g} s.", ErrorKind.TIMEOUT) from None


async def _refuse(context: Any, error: ApiError) -> Any:
    trailing = headers_of(error) | ({"x-error-code": error.code} if error.code else {})
    return await context.abort(STATUS_CODES[error.kind], _details(error), tuple(trailing.items()))


def _details(error: ApiError) -> str:
    """Two fields have other names here than in HTTP."""
    field, colon, cause = str(error).partition(": ")
    return OUR_NAMES.get(field.partition(".")[0], field) + colon + cause
