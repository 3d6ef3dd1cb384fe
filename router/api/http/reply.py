"""What the HTTP server needs from an adapter's reply."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from hotstage.router import Json
from hotstage.router.control.events import Output
from hotstage.router.errors import ApiError


class HttpReply(ABC):
    """One generation in one API's words: as a whole body, or as server-sent events."""

    @abstractmethod
    async def whole(self) -> Json: ...

    def first_events(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, output: Output) -> bytes:
        """The events for one token. There are none if its text is being held back."""

    def closing_events(self) -> Iterable[bytes]:
        """Events before the last that each repeat the answer, and so are encoded one at a time."""
        return ()

    @abstractmethod
    def last_events(self) -> bytes: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> bytes:
        """The last events of a stream that failed. One that just ended would look like success."""
