"""/v1/embeddings."""

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from hotstage.router.embeddings.inputs import EmbeddingsBody
from hotstage.router.embeddings.service import Embeddings, embeddings_envelope
from hotstage.router.web.exchange import WhileConnected, json_response, read_json
from hotstage.router.web.openapi import takes


def embedding_routes(embeddings: Embeddings) -> APIRouter:
    routes = APIRouter()

    @routes.post("/v1/embeddings", openapi_extra=takes(EmbeddingsBody))
    async def embed(request: Request) -> Response:
        fields = await read_json(request)
        envelope = embeddings_envelope(request.headers, request.path_params.get("route"))

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            reply, headers = await embeddings.answer(fields, envelope)
            await json_response(reply, headers=headers)(scope, receive, send)

        return WhileConnected(respond)

    return routes
