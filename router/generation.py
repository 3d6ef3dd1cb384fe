"""A running request, as a front end sees it."""

from collections.abc import AsyncIterator

from hotstage.net import Mailbox
from hotstage.router.classify import CLASS_HEADER
from hotstage.router.events import Output
from hotstage.router.request import ApiError, Request


class Generation:
    def __init__(self, request: Request, arrived_at: float) -> None:
        self.request = request
        self.arrived_at = arrived_at
        self.first_token_at = self.last_token_at = arrived_at
        self.output_tokens = 0
        self.finish_reason = ""
        self.error: ApiError | None = None
        # Holds max_tokens outputs at most, however slowly the caller reads.
        self._unread: Mailbox[Output | ApiError] = Mailbox()

    @property
    def headers(self) -> dict[str, str]:
        traffic_class = self.request.traffic_class
        # Each class is reached by a built-in route of the same name.
        return {
            "x-request-id": self.request.id,
            "x-route": traffic_class,
            CLASS_HEADER: traffic_class,
        }

    def deliver(self, output: Output, now: float) -> None:
        if self.output_tokens == 0:
            self.first_token_at = now
        self.last_token_at = now
        self.output_tokens += 1
        self.finish_reason = output.finish_reason
        self._unread.put(output)

    def fail(self, error: ApiError) -> None:
        self.error = error
        self._unread.put(error)

    async def __aiter__(self) -> AsyncIterator[Output]:
        while True:
            for output in await self._unread.take_all():
                if isinstance(output, ApiError):
                    raise output
                yield output
                if output.finish_reason:
                    return
