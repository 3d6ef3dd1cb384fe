"""Bounds a reply, whose size a short request can otherwise multiply into gigabytes."""

from hotstage.router.errors import ApiError
from hotstage.router.processing.prompts import Body, Prompts

MAX_REPLY_TOKENS = 1 << 19  # Of all its choices.
MAX_REPLY_LOGPROBS = 1 << 18  # Each token's own, and each alternative's.
MAX_ECHOED_CHARACTERS = 1 << 23
# The counts above come to less than this, unless the tokens are of freakish length.
MAX_KEPT_BYTES = 32 << 20
LEAST_LOWERED_LIMIT = 1024


def fit_reply(body: Body, prompts: Prompts, limits: list[int]) -> list[int]:
    """Each prompt's limit on tokens. One that the caller left open may be lowered to fit."""
    if body.n * sum(len(echo.text) for echo in prompts.echoes) > MAX_ECHOED_CHARACTERS:
        raise too_large("echo", f"repeat over {MAX_ECHOED_CHARACTERS:,} characters")

    room, bound = MAX_REPLY_TOKENS // body.n, f"{MAX_REPLY_TOKENS:,} tokens"
    if body.alternatives is not None:
        scored_tokens = sum(len(echo.offsets) for echo in prompts.echoes)
        per_token = 1 + max(body.alternatives, 1)  # A token's own entry costs more than another's.
        room = MAX_REPLY_LOGPROBS // (body.n * per_token) - scored_tokens
        bound = f"{MAX_REPLY_LOGPROBS:,} logprobs, counting each alternative"
    field, asked = body.output_limit
    if asked == 0:  # A worker samples one token even so, but it is not in the reply.
        room += len(limits)
    if sum(limits) <= room:
        return limits
    share = room // len(limits)
    if asked is not None or share < max(LEAST_LOWERED_LIMIT, body.min_tokens):
        raise too_large(field, f"hold over {bound}")
    return [min(limit, share) for limit in limits]


def too_large(field: str, excess: str) -> ApiError:
    message = f"{field}: the reply could {excess}. Ask for fewer tokens, choices or alternatives."
    return ApiError(message, param=field, code="reply_too_large")
