"""What a front end needs of a reply, whatever its format."""

import time
from abc import ABC, abstractmethod

import orjson

from hotstage.router import Json
from hotstage.router.api.openai.replies.size import MAX_KEPT_BYTES, too_large
from hotstage.router.control.events import Output
from hotstage.router.errors import ApiError
from hotstage.router.runtime.generation import Generation


class Reply(ABC):
    """It is either read whole, or given each output in turn for its server-sent events."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._created_at = int(time.time())
        self._kept_bytes = 0

    async def whole(self) -> Json:
        # Token by token, so that no long reply is built all at once while streams wait.
        while outputs := await self._generation.read():
            for output in outputs:
                self._count_kept(len(output.text))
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

    def _encoded(self, content: Json) -> orjson.Fragment:
        """For what is kept until the end. As objects it would take several times the memory,
        and writing the reply, or collecting garbage, would stall every stream.
        """
        encoded = bytes(memoryview(orjson.dumps(content)))  # The copy has no spare capacity.
        self._count_kept(len(encoded))
        return orjson.Fragment(encoded)

    def _count_kept(self, size: int) -> None:
        self._kept_bytes += size
        if self._kept_bytes > MAX_KEPT_BYTES:
            self._generation.fail(too_large("max_tokens", f"exceed {MAX_KEPT_BYTES >> 20} MiB"))

    @abstractmethod
    def _keep(self, output: Output) -> None: ...

    @abstractmethod
    def _as_whole(self) -> Json: ...
