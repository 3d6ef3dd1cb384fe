"""The endpoints that generate: the body that each takes, and the reply that it gives."""

from hotstage.router.api.http.replying import HttpReply
from hotstage.router.api.openai.replies.chat import ChatReply
from hotstage.router.api.openai.replies.completions import CompletionReply
from hotstage.router.api.openai.replies.responses import ResponsesReply
from hotstage.router.api.openai.schemas.chat import ChatBody
from hotstage.router.api.openai.schemas.completions import CompletionBody
from hotstage.router.api.openai.schemas.responses import ResponsesBody
from hotstage.router.runtime.generation import Generation

Body = ChatBody | CompletionBody | ResponsesBody
BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
}


def reply_to(body: Body, generation: Generation) -> HttpReply:
    match body:
        case ChatBody():
            return ChatReply(generation, body)
        case CompletionBody():
            return CompletionReply(generation, body)
        case ResponsesBody():
            return ResponsesReply(generation, body)
