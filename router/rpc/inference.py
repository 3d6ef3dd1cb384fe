"""The Inference service. Each call takes the path of its HTTP twin."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

import grpc

from hotstage.protos import inference_pb2 as pb
from hotstage.protos.inference_pb2_grpc import InferenceServicer
from hotstage.router.classify import Envelope
from hotstage.router.embeddings.inputs import EmbeddingsBody
from hotstage.router.embeddings.service import Embeddings, embeddings_envelope
from hotstage.router.endpoints import reply_to
from hotstage.router.faults import our_fault
from hotstage.router.intake import envelope_of
from hotstage.router.loop import Router
from hotstage.router.request import ApiError, Json
from hotstage.router.rpc.bodies import fields_of, generation_body, tokenize_body
from hotstage.router.rpc.responses import embed_response, generate_response
from hotstage.router.schemas.tokens import DetokenizeBody

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Inference"].full_name
ROUTE_KEY = "x-route"
STALL_LIMIT_S = 60.0
OUR_NAMES = {"response_format": "json_schema", "top_logprobs": "logprobs"}
STATUS_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
}


class InferenceService(InferenceServicer):
    def __init__(self, router: Router, embeddings: Embeddings) -> None:
        self._router = router
        self._embeddings = embeddings

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> pb.GenerateResponse:
        async with self._serving(context) as metadata:
            body = generation_body(request, stream=False)
            envelope = _timed(envelope_of(body, metadata, metadata.get(ROUTE_KEY)), context)
            async with self._router.generate(body, envelope) as generation:
                reply = await reply_to(self._router, body, generation).whole()
            # Only now, because a client does not retry a call whose metadata has come.
            await context.send_initial_metadata(tuple(generation.headers.items()))
            return generate_response(reply)

    async def GenerateStream(self, request: pb.GenerateRequest, context: Any) -> None:
        # Writing, rather than yielding, lets a cancelled call unwind this block at once.
        async with self._serving(context) as metadata:
            body = generation_body(request, stream=True)
            envelope = _timed(envelope_of(body, metadata, metadata.get(ROUTE_KEY)), context)
            async with self._router.generate(body, envelope) as generation:
                await context.send_initial_metadata(tuple(generation.headers.items()))
                reply = reply_to(self._router, body, generation)
                while outputs := await generation.read():
                    for output in outputs:
                        for chunk in reply.chunks(output):
                            await _write(context, chunk)
                await _write(context, reply.usage_chunk())

    async def Embed(self, request: pb.EmbedRequest, context: Any) -> pb.EmbedResponse:
        async with self._serving(context) as metadata:
            body = EmbeddingsBody.parse(fields_of(request))
            envelope = embeddings_envelope(metadata, metadata.get(ROUTE_KEY))
            embedded = await self._embeddings.embed(body, envelope)
            await context.send_initial_metadata(tuple(embedded.headers.items()))
            return await asyncio.to_thread(embed_response, embedded)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        async with self._serving(context) as metadata:
            tokens = await self._router.intake.tokenize(tokenize_body(request), metadata)
            context_tokens = self._router.settings.max_context
            return pb.TokenizeResponse(tokens=tokens, max_model_len=context_tokens)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Any
    ) -> pb.DetokenizeResponse:
        async with self._serving(context) as metadata:
            body = DetokenizeBody.parse({"tokens": []} | fields_of(request))
            prompt = await self._router.intake.detokenize(body, metadata)
            return pb.DetokenizeResponse(prompt=prompt)

    @contextlib.asynccontextmanager
    async def _serving(self, context: Any) -> AsyncIterator[dict[str, str]]:
        """Checks the key, yields the metadata that is text, and turns errors into statuses."""
        metadata = {k: v for k, v in context.invocation_metadata() if isinstance(v, str)}
        try:
            self._router.intake.classifier.caller(metadata)
            yield metadata
        except ApiError as error:
            await _refuse(context, error)
        except grpc.aio.BaseError:
            raise  # The call has ended already.
        except Exception as error:
            await _refuse(context, our_fault(error, "A gRPC call"))


def _timed(envelope: Envelope, context: Any) -> Envelope:
    remaining_s = context.time_remaining()
    return replace(envelope, timeout_s=math.inf if remaining_s is None else remaining_s)


async def _write(context: Any, chunk: Json) -> None:
    try:
        async with asyncio.timeout(STALL_LIMIT_S):
            await context.write(generate_response(chunk))
    except TimeoutError:
        raise ApiError(f"Nothing was read for {STALL_LIMIT_S:g} s.", status=408) from None


async def _refuse(context: Any, error: ApiError) -> None:
    trailing = error.headers | ({"x-error-code": error.code} if error.code else {})
    await context.abort(STATUS_CODES[error.status], _details(error), tuple(trailing.items()))


def _details(error: ApiError) -> str:
    """Two fields have other names here than in HTTP."""
    field, colon, cause = str(error).partition(": ")
    return OUR_NAMES.get(field.partition(".")[0], field) + colon + cause
