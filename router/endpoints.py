"""The endpoints that generate: the body that each takes, and the reply that it gives."""

from hotstage.router.generation import Generation
from hotstage.router.intake import Body
from hotstage.router.loop import Router
from hotstage.router.replies import ChatReply, CompletionReply, Reply
from hotstage.router.schemas.chat import ChatBody
from hotstage.router.schemas.completions import CompletionBody

BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
}


def reply_to(router: Router, body: Body, generation: Generation) -> Reply:
    reply_type = ChatReply if isinstance(body, ChatBody) else CompletionReply
    return reply_type(generation, router.settings.served_name, router.intake.text)
