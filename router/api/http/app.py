"""The HTTP application: its routes, keys and errors."""

import functools
import time
from collections.abc import AsyncIterator, Sequence

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotstage.router.api.admin import operator_routes
from hotstage.router.api.errors import (
    forget_request,
    our_fault,
    receipt_headers,
)
from hotstage.router.api.http.browsers import BrowserGuard
from hotstage.router.api.http.connection import TRANSPORT
from hotstage.router.api.http.exchange import (
    WhileConnected,
    error_response,
    json_response,
    read_body,
    tenant_of,
)
from hotstage.router.api.http.openapi import takes
from hotstage.router.api.http.sse import stream_reply
from hotstage.router.api.openai.endpoints import BODIES, reply_to
from hotstage.router.api.openai.errors import error_body
from hotstage.router.api.openai.schemas.tokens import DetokenizeBody, TokenizeBody
from hotstage.router.errors import ApiError
from hotstage.router.processing.preprocessor import envelope_of
from hotstage.router.processing.prompts import Body
from hotstage.router.runtime.classify import Envelope
from hotstage.router.runtime.memory import FREE_BYTES
from hotstage.router.runtime.service import Router


class _OwningUp:
    """Answers an unexpected exception. Starlette would raise it again, and uvicorn log its text."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except Exception as error:
            fault = our_fault(error, "An HTTP request")
            try:
                await error_response(fault)(scope, receive, send)
            except RuntimeError:  # The response had begun.
                scope["state"][TRANSPORT].abort()


class _CountingReplies:
    """Keeps a large reply in its tenant's memory budget until the caller has read it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_counted(message: Message) -> None:
            size_bytes = len(message.get("body", b""))
            if size_bytes > FREE_BYTES and "hold" in scope["state"]:
                scope["state"]["hold"].add_reply(size_bytes)
                await send({**message, "more_body": True})
                message = {**message, "body": b""}  # Sending this waits for the socket to drain.
            await send(message)

        await self._app(scope, receive, send_counted)


def build_app(router: Router, more_routes: Sequence[APIRouter] = ()) -> FastAPI:
    """All routes but the operator's check the key first, and are served under named routes too."""
    app = FastAPI(title="Hotstage", version="1", docs_url=None, redoc_url=None)

    async def identify(request: Request) -> AsyncIterator[None]:
        request.state.tenant = router.classifier.caller(request.headers)
        with router.memory.holding(request.state.tenant) as request.state.hold:
            yield  # Until the reply has been sent.

    keyed = [Depends(identify)]
    own_routes = [_generation_routes(router), _token_routes(router), _model_routes(router)]
    for routes in (*own_routes, *more_routes):
        app.include_router(routes, dependencies=keyed)
        app.include_router(
            routes, dependencies=keyed, prefix="/routes/{route}", include_in_schema=False
        )
    app.include_router(operator_routes(router))
    app.add_middleware(_CountingReplies)
    app.add_middleware(_OwningUp)
    app.add_middleware(BrowserGuard, router.settings.access, lambda: router.policy)

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        forget_request(error)
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}. The API is under /v1."
        return json_response(error_body(ApiError(message)), error.status_code, error.headers)

    return app


def _generation_routes(router: Router) -> APIRouter:
    routes = APIRouter()

    def add(path: str, body_type: type[Body]) -> None:
        @routes.post(path, name=body_type.endpoint, openapi_extra=takes(body_type))
        async def generate(request: Request) -> Response:
            body = await read_body(request, body_type)
            envelope = envelope_of(body, request.headers, request.path_params.get("route"))
            return WhileConnected(functools.partial(_answer, router, body, envelope))

    for path, body_type in BODIES.items():
        add(path, body_type)
    return routes


async def _answer(
    router: Router, body: Body, envelope: Envelope, scope: Scope, receive: Receive, send: Send
) -> None:
    async with router.generate(body, envelope) as generation:
        scope["state"]["hold"].excuse(generation.prompt_tokens)
        reply = reply_to(router, body, generation)
        if body.stream:
            await stream_reply(generation, reply, scope, send)
        else:
            headers = receipt_headers(generation.receipt)
            await json_response(await reply.whole(), headers=headers)(scope, receive, send)


def _token_routes(router: Router) -> APIRouter:
    routes = APIRouter()

    @routes.post("/tokenize", openapi_extra=takes(TokenizeBody))
    async def tokenize(request: Request) -> Response:
        body = await read_body(request, TokenizeBody)

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            tokens = await router.preprocessor.tokenize(body, request.headers)
            context = router.settings.max_context
            reply = {"count": len(tokens), "max_model_len": context, "tokens": tokens}
            await json_response(reply)(scope, receive, send)

        return WhileConnected(respond)

    @routes.post("/detokenize", openapi_extra=takes(DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        body = await read_body(request, DetokenizeBody)
        return json_response(
            {"prompt": await router.preprocessor.detokenize(body, request.headers)}
        )

    return routes


def _model_routes(router: Router) -> APIRouter:
    routes = APIRouter()
    about = {"object": "model", "created": int(time.time()), "owned_by": "hotstage"}
    models = {name: {"id": name, **about} for name in router.settings.served_names}

    @routes.get("/v1/models")
    async def list_models(request: Request) -> Response:
        if route := request.path_params.get("route"):  # Clients try their base URL here first.
            router.classifier.named_route(route, tenant_of(request), request.headers)
        return json_response({"object": "list", "data": list(models.values())})

    @routes.get("/v1/models/{model_id:path}")
    async def get_model(model_id: str) -> Response:
        if model_id not in models:
            router.preprocessor.check_model(model_id)
        return json_response(models[model_id])

    return routes
