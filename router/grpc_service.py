"""The gRPC front end."""

from typing import Any

import grpc
from pydantic import Field

from hotstage.protos.inference_pb2 import GenerateRequest, GenerateResponse
from hotstage.protos.inference_pb2_grpc import InferenceServicer
from hotstage.router.events import Output
from hotstage.router.generation import Generation
from hotstage.router.intake import envelope_of
from hotstage.router.loop import Router
from hotstage.router.prompts import Body
from hotstage.router.request import ApiError
from hotstage.router.schemas.chat import ChatBody
from hotstage.router.schemas.completions import CompletionBody
from hotstage.router.schemas.values import Alternatives

STATUS_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


class _GrpcChatBody(ChatBody):
    """Here `logprobs` is a count, as it is in a text completion."""

    logprobs: bool = Field(validation_alias="wants_logprobs")
    top_logprobs: Alternatives = Field(default=0, validation_alias="logprobs")


class InferenceService(InferenceServicer):
    def __init__(self, router: Router) -> None:
        self._router = router

    async def Generate(self, request: GenerateRequest, context: Any) -> None:  # type: ignore[override]  # noqa: N802
        # Writing, rather than yielding, lets a cancelled call unwind this block at once.
        try:
            body, metadata = _as_body(request), dict(context.invocation_metadata())
            envelope = envelope_of(body, metadata, route_name=metadata.get("x-route"))
            async with self._router.generate(body, envelope) as generation:
                await context.send_initial_metadata(tuple(generation.headers.items()))
                while outputs := await generation.read():
                    for output in outputs:
                        await context.write(self._response(generation, output))
        except ApiError as error:
            await context.abort(
                STATUS_CODES[error.status], str(error), tuple(error.headers.items())
            )

    def _response(self, generation: Generation, output: Output) -> GenerateResponse:
        token = output.token
        response = GenerateResponse(
            text=output.text, token_id=token.id, finish_reason=output.finish_reason
        )
        if token.HasField("logprob"):
            response.logprob = token.logprob
        for token_id, logprob in zip(token.top_ids, token.top_logprobs, strict=True):
            text = self._router.intake.text.token_text(token_id)
            response.top_logprobs.add(token_id=token_id, text=text, logprob=logprob)
        if output.finish_reason:
            response.usage.prompt_tokens = generation.prompt_tokens
            response.usage.completion_tokens = generation.output_tokens
        return response


def _as_body(request: GenerateRequest) -> Body:
    """Validated like an HTTP body, whose field names it shares."""
    if request.HasField("prompt") == bool(request.messages):
        raise ApiError("messages, prompt: give exactly one of the two.")
    fields = {field.name: value for field, value in request.ListFields()}
    fields |= {"stop": list(request.stop), "stream": True}
    if request.HasField("prompt"):
        return CompletionBody.parse(fields)
    fields["messages"] = [{"role": m.role, "content": m.content} for m in request.messages]
    return _GrpcChatBody.parse(fields | {"wants_logprobs": request.HasField("logprobs")})
