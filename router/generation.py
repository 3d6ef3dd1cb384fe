"""A running request, as a front end sees it."""

import asyncio
from collections.abc import Callable

from hotstage.policy.types import CLASS_HEADER
from hotstage.router.events import Output
from hotstage.router.request import ApiError, Request


class Generation:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.traffic_class = request.route.traffic_class  # Until it is demoted.
        self.prompt_tokens = len(request.prompt_ids)
        self.output_tokens = 0
        self.finish_reason = ""
        self.error: ApiError | None = None
        # A front end may pass an output on in here, and return True, to save waking its reader.
        self.shortcut: Callable[[Output], bool] = lambda output: False
        self._unread: list[Output] = []  # At most max_tokens, however slowly the caller reads.
        self._waiting_reader: asyncio.Future[None] | None = None

    @property
    def headers(self) -> dict[str, str]:
        return {
            "x-request-id": self.request.id,
            "x-route": self.request.route.name,
            CLASS_HEADER: self.traffic_class,
        }

    def deliver(self, output: Output) -> None:
        self.output_tokens += 1
        self.finish_reason = output.finish_reason
        # Only while the reader waits is nothing ahead of this output.
        if not (self._waiting_reader and self.shortcut(output)):
            self._unread.append(output)
            self._wake_reader()

    def fail(self, error: ApiError) -> None:
        error.headers |= self.headers
        self.error = error
        self._wake_reader()

    async def read(self) -> list[Output]:
        """Wait for outputs, and take all that there are. Empty once the last has been read."""
        while not (self._unread or self.finish_reason):
            if self.error:
                raise self.error
            self._waiting_reader = asyncio.get_running_loop().create_future()
            await self._waiting_reader
        outputs, self._unread = self._unread, []
        return outputs

    def _wake_reader(self) -> None:
        reader, self._waiting_reader = self._waiting_reader, None
        if reader and not reader.cancelled():
            reader.set_result(None)
