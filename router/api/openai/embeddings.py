"""/v1/embeddings."""

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from hotstage.router.api.errors import receipt_headers
from hotstage.router.api.http.exchange import WhileConnected, hold_of, json_response, read_body
from hotstage.router.api.http.openapi import takes
from hotstage.router.processing.embedding_inputs import EmbeddingsBody
from hotstage.router.runtime.embeddings import Embeddings, embeddings_envelope


def embedding_routes(embeddings: Embeddings) -> APIRouter:
    routes = APIRouter()

    @routes.post("/v1/embeddings", openapi_extra=takes(EmbeddingsBody))
    async def embed(request: Request) -> Response:
        body = await read_body(request, EmbeddingsBody)
        envelope = embeddings_envelope(request.headers, request.path_params.get("route"))

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            reply, receipt = await embeddings.answer(body, envelope, hold_of(request))
            await json_response(reply, headers=receipt_headers(receipt))(scope, receive, send)

        return WhileConnected(respond)

    return routes
