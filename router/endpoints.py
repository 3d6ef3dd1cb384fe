"""The endpoints that generate: the body that each takes, and the reply that it gives."""

from typing import overload

from hotstage.router.generation import Generation
from hotstage.router.loop import Router
from hotstage.router.prompts import Body
from hotstage.router.replies.base import Reply
from hotstage.router.replies.chat import ChatReply
from hotstage.router.replies.choices import ChoicesReply
from hotstage.router.replies.completions import CompletionReply
from hotstage.router.replies.responses import ResponsesReply
from hotstage.router.schemas.chat import ChatBody
from hotstage.router.schemas.completions import CompletionBody
from hotstage.router.schemas.responses import ResponsesBody

BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
}


@overload
def reply_to(
    router: Router, body: ChatBody | CompletionBody, generation: Generation
) -> ChoicesReply: ...
@overload
def reply_to(router: Router, body: Body, generation: Generation) -> Reply: ...
def reply_to(router: Router, body: Body, generation: Generation) -> Reply:
    model, text = router.settings.served_name, router.intake.text
    match body:
        case ChatBody():
            return ChatReply(generation, body, model, text)
        case CompletionBody():
            return CompletionReply(generation, body, model, text)
        case ResponsesBody():
            return ResponsesReply(generation, body, model, text)
