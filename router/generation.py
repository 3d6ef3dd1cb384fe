"""A running call, as a front end sees it."""

import asyncio
from collections.abc import Callable

from hotstage.policy.types import BATCH, CLASS_HEADER
from hotstage.router.call import Call
from hotstage.router.events import Output
from hotstage.router.request import ApiError


class Generation:
    def __init__(self, call: Call) -> None:
        self.call = call
        self.id = call.requests[0].id
        self.traffic_class = call.requests[0].route.traffic_class  # Until it is demoted.
        self.prompt_tokens = call.prompt_tokens
        self.cached_tokens = 0  # Of the prompts.
        self.output_tokens = 0
        self.error: ApiError | None = None
        # A front end may pass an output on in here, and return True, to save waking its reader.
        self.shortcut: Callable[[Output], bool] = lambda output: False
        self._unfinished = len(call.requests)
        self._unread: list[Output] = []  # At most max_tokens a choice, however slow the caller.
        self._waiting_reader: asyncio.Future[None] | None = None

    @property
    def headers(self) -> dict[str, str]:
        return {
            "x-request-id": self.id,
            "x-route": self.call.requests[0].route.name,
            CLASS_HEADER: self.traffic_class,
        }

    @property
    def service_tier(self) -> str:
        """OpenAI's nearest name for its class."""
        return "flex" if self.traffic_class == BATCH else "default"

    def deliver(self, output: Output) -> None:
        self.output_tokens += 1
        if output.token.cached_tokens and not self.call.requests[output.index].follows_a_sibling:
            self.cached_tokens += output.token.cached_tokens
        if output.finish_reason:
            self._unfinished -= 1
        # Only while the reader waits is nothing ahead of this output.
        if not (self._waiting_reader and self.shortcut(output)):
            self._unread.append(output)
            self._wake_reader()

    def fail(self, error: ApiError) -> None:
        error.headers |= self.headers
        self.error = self.error or error
        self._wake_reader()

    async def read(self) -> list[Output]:
        """Wait for outputs, and take all that there are. Empty once every choice has ended."""
        while self._unfinished and not (self._unread or self.error):
            self._waiting_reader = asyncio.get_running_loop().create_future()
            await self._waiting_reader
        if self.error and not self._unread:
            raise self.error
        outputs, self._unread = self._unread, []
        return outputs

    def _wake_reader(self) -> None:
        reader, self._waiting_reader = self._waiting_reader, None
        if reader and not reader.cancelled():
            reader.set_result(None)
