"""Serves a generation over HTTP, whichever API asked for it."""

from collections.abc import Callable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from hotstage.router.api.errors import receipt_headers
from hotstage.router.api.http.exchange import WhileConnected, json_response
from hotstage.router.api.http.reply import HttpReply
from hotstage.router.api.http.sse import stream_reply
from hotstage.router.processing.inputs import GenerationRequest
from hotstage.router.runtime.classify import Envelope
from hotstage.router.runtime.generation import Generation
from hotstage.router.runtime.service import Router


def generation_response(
    router: Router,
    asked: GenerationRequest,
    envelope: Envelope,
    reply_to: Callable[[Generation], HttpReply],
) -> Response:
    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        async with router.generate(asked, envelope) as generation:
            scope["state"]["hold"].excuse(generation.prompt_tokens)
            reply = reply_to(generation)
            if envelope.stream:
                await stream_reply(generation, reply, scope, send)
            else:
                headers = receipt_headers(generation.receipt)
                await json_response(await reply.whole(), headers=headers)(scope, receive, send)

    return WhileConnected(respond)
