"""A running call, as a front end sees it."""

import asyncio
from collections import deque
from collections.abc import Callable

from hotstage.config.policy.types import BATCH
from hotstage.router.control.events import Output
from hotstage.router.errors import ApiError, ErrorKind, Receipt
from hotstage.router.processing.call import Call

MAX_UNREAD_TOKENS = 1 << 16
TOKENS_PER_READ = 256  # Other calls get a turn between reads.


class Generation:
    def __init__(self, call: Call, system_fingerprint: str | None = None) -> None:
        # For the top of a reply.
        self.about_model = {"system_fingerprint": system_fingerprint} if system_fingerprint else {}
        self.call = call
        self.id = call.requests[0].id
        self.traffic_class = call.requests[0].route.traffic_class  # Until it is demoted.
        self.prompt_tokens = call.prompt_tokens
        self.cached_tokens = 0  # Of the prompts.
        self.output_tokens = 0
        self.error: ApiError | None = None
        # A front end may pass an output on in here, and return True, to save waking its reader.
        self.shortcut: Callable[[Output], bool] = lambda output: False
        # A reply may take each choice's first output here, before it reads that. This runs on a
        # thread, because such an output holds the scores of a whole prompt.
        self.take_scores: Callable[[Output], None] | None = None
        self._unfinished = len(call.requests)
        self._unread: deque[Output] = deque()
        self._waiting_reader: asyncio.Future[None] | None = None

    @property
    def receipt(self) -> Receipt:
        return Receipt(self.id, self.call.requests[0].route.name, self.traffic_class)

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
        if len(self._unread) >= MAX_UNREAD_TOKENS:
            message = f"Over {MAX_UNREAD_TOKENS:,} tokens wait to be read. Read the stream faster."
            self.fail(ApiError(message, ErrorKind.TIMEOUT))
        # Only while the reader waits is nothing ahead of this output.
        may_skip_ahead = self._waiting_reader and not self._has_scores(output)
        if not (self.error or (may_skip_ahead and self.shortcut(output))):
            self._unread.append(output)
            self._wake_reader()

    def fail(self, error: ApiError) -> None:
        error.receipt = self.receipt
        self.error = self.error or error
        self._wake_reader()

    async def read(self) -> list[Output]:
        """Wait for outputs, and take some. Empty once every choice has ended."""
        if self._unread:
            await asyncio.sleep(0)
        while self._unfinished and not (self._unread or self.error):
            self._waiting_reader = asyncio.get_running_loop().create_future()
            await self._waiting_reader
        if self.error and not self._unread:
            raise self.error
        outputs = [self._unread.popleft() for _ in range(min(len(self._unread), TOKENS_PER_READ))]
        if self.take_scores:
            for first in filter(self._has_scores, outputs):
                await asyncio.to_thread(self.take_scores, first)
        return outputs

    def _has_scores(self, output: Output) -> bool:
        return self.take_scores is not None and output.token.position == 0

    def _wake_reader(self) -> None:
        reader, self._waiting_reader = self._waiting_reader, None
        if reader and not reader.cancelled():
            reader.set_result(None)
