"""The HTTP front end."""

import asyncio
import time
from collections.abc import Mapping

import orjson
import pydantic_core
from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from hotstage.router.intake import Body, envelope_of
from hotstage.router.loop import Router
from hotstage.router.replies import ChatReply, CompletionReply, Json, error_reply
from hotstage.router.request import ApiError
from hotstage.router.schemas import MAX_BODY_BYTES, ChatBody, CompletionBody
from hotstage.router.sse import stream_reply
from hotstage.router.status import cluster_status

BODY_TIMEOUT_S = 60.0


def build_app(router: Router) -> FastAPI:
    app = FastAPI(title="Hotstage", openapi_url=None)
    name = router.settings.served_name
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "hotstage"}

    api = APIRouter()

    @api.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return Answer(router, ChatBody.parse(await _read_json(request)), request)

    @api.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return Answer(router, CompletionBody.parse(await _read_json(request)), request)

    @api.get("/v1/models")
    async def list_models(request: Request) -> Response:
        if route := request.path_params.get("route"):  # Clients try their base URL here first.
            router.intake.classifier.known_route(route)
        return _json({"object": "list", "data": [model]})

    @api.get("/v1/models/{model_id:path}")
    async def get_model(model_id: str) -> Response:
        router.intake.check_model(model_id)
        return _json(model)

    app.include_router(api)
    app.include_router(api, prefix="/routes/{route}")

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if not router.core.workers:
            raise ApiError("No worker is running.", status=503, code="unavailable")
        return _json({"status": "ok"})

    @app.get("/status")
    async def status() -> Response:
        return _json(cluster_status(router.core, router.refused_edit))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(router.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return _json(error_reply(error), error.status, error.headers)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}. The API is under /v1."
        refusal = ApiError(message, status=error.status_code)
        return _json(error_reply(refusal), refusal.status, error.headers)

    return app


class Answer(Response):
    """Generates while it responds, so that the work lasts exactly as long as the connection."""

    def __init__(self, router: Router, body: Body, request: Request) -> None:
        super().__init__()
        self._router = router
        self._body = body
        self._envelope = envelope_of(body, request.headers, request.path_params.get("route"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        # The body has been read, so the next message says that the exchange is over.
        hang_up = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            hang_up.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        router, body = self._router, self._body
        async with router.generate(body, self._envelope) as generation:
            reply_type = ChatReply if isinstance(body, ChatBody) else CompletionReply
            reply = reply_type(generation, router.settings.served_name, router.intake.text)
            if body.stream:
                await stream_reply(
                    generation, reply, body.stream_options.include_usage, scope, send
                )
            else:
                outputs = []
                while more := await generation.read():
                    outputs += more
                await _json(reply.whole(outputs), headers=generation.headers)(scope, receive, send)


async def _read_json(request: Request) -> object:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    message = f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send a shorter prompt."
                    raise ApiError(message, status=413)
    except (TimeoutError, ClientDisconnect):
        raise ApiError("The body did not arrive whole. Send it again.", status=408) from None
    try:
        return pydantic_core.from_json(body)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.", code="invalid_json") from None


def _json(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, media_type="application/json")
