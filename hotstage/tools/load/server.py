"""What the load generator needs from a server, whatever its protocol."""

from collections.abc import AsyncGenerator
from typing import Any, NamedTuple, Protocol

from hotstage.tools.load.calls import Call
from hotstage.tools.load.made_up import made_up_prompt

REPLY_TIMEOUT_S = 3600.0
STATUS_TIMEOUT_S = 5.0
# After a space, each is one token in the common vocabularies.
WORDS = """
    time year people way day man thing woman life child world school state family student group
    country problem hand part place case week company system program question work government
    number night point home water room mother area money story fact month lot right study book eye
    job word business issue side kind head house service friend father power hour game line end
    member law car city name team minute idea body back parent face level office door health art
""".split()  # noqa: SIM905


class StreamEvent(NamedTuple):
    """One event of a streamed answer."""

    has_text: bool
    is_last: bool


class Usage(NamedTuple):
    """The server's own count of a request's tokens."""

    prompt_tokens: int
    output_tokens: int


class UnreachableError(Exception):
    """No whole answer came, and no error from the server either."""


class ServerClient(Protocol):
    template_tokens: int  # What its chat template adds to a prompt.

    def stream(self, call: Call, salt: str) -> AsyncGenerator[StreamEvent | Usage]:
        """Sends a call and yields its events. It raises RefusedError or UnreachableError."""

    async def status(self) -> dict[str, Any] | None:
        """Hotstage's `/status`. None from any other server."""


def messages_of(call: Call, template_tokens: int, salt: str) -> list[dict[str, str]]:
    if not call.messages:
        words = made_up_prompt(call, max(call.prompt_tokens - template_tokens, 1), WORDS, salt)
        return [{"role": "user", "content": " ".join(words)}]
    # A file's prompts are sent many times over, and must not be answered from a prefix cache.
    *earlier, last = call.messages
    mark = " ".join(made_up_prompt(call, 3, WORDS, salt))
    return [*earlier, last | {"content": f"{mark}. {last['content']}"}]
