"""The endpoints that generate: the body that each takes, and the reply that it gives."""

from typing import overload

from hotstage.router.api.openai.replies.base import Reply
from hotstage.router.api.openai.replies.chat import ChatReply
from hotstage.router.api.openai.replies.choices import ChoicesReply
from hotstage.router.api.openai.replies.completions import CompletionReply
from hotstage.router.api.openai.replies.responses import ResponsesReply
from hotstage.router.api.openai.schemas.chat import ChatBody
from hotstage.router.api.openai.schemas.completions import CompletionBody
from hotstage.router.api.openai.schemas.responses import ResponsesBody
from hotstage.router.processing.prompts import Body
from hotstage.router.runtime.generation import Generation
from hotstage.router.runtime.service import Router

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
    model, text = router.settings.served_name, router.tokenizer
    match body:
        case ChatBody():
            return ChatReply(generation, body, model, text)
        case CompletionBody():
            return CompletionReply(generation, body, model, text)
        case ResponsesBody():
            return ResponsesReply(generation, body, model, text)
