"""What a front end needs of a reply, whatever its format."""

import time
from abc import ABC, abstractmethod

from hotstage.router.events import Output
from hotstage.router.generation import Generation
from hotstage.router.request import ApiError, Json


class Reply(ABC):
    """It is either read whole, or given each output in turn for its server-sent events."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._created_at = int(time.time())

    async def whole(self) -> Json:
        # Token by token, so that no long reply is built all at once while streams wait.
        while outputs := await self._generation.read():
            for output in outputs:
                self._keep(output)
        return self._as_whole()

    def first_events(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, output: Output) -> bytes:
        """Empty if this token has nothing to say yet."""

    @abstractmethod
    def last_events(self) -> bytes: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> bytes:
        """In place of the last. A stream that just ended would look like success."""

    @abstractmethod
    def _keep(self, output: Output) -> None: ...

    @abstractmethod
    def _as_whole(self) -> Json: ...
