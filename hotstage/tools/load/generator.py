"""The load generator: sends calls at their times or one after another, and keeps the replies."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Iterable
from dataclasses import replace

from hotstage.client import RefusedError
from hotstage.tools.load.calls import Call, Reply
from hotstage.tools.load.server import ServerClient, UnreachableError, Usage

OVERLOAD_STATUSES = (429, 503)
PAUSE_AFTER_ERROR_S = 0.2  # Without it, a caller that is refused would spin.


class Run:
    """Sends calls to one server, and keeps the replies.

    Its clock starts when it is made. Cancelling a method cuts off that method's calls.
    """

    def __init__(self, server: ServerClient) -> None:
        self.replies: list[Reply] = []  # As each ends.
        self.open: list[Call] = []
        self.worst_delay_s = 0.0  # The latest that a call was sent. Latency includes the delay.
        self._server = server
        self._salt = secrets.token_hex(4)
        self._began_at = time.perf_counter()

    @property
    def now_s(self) -> float:
        return time.perf_counter() - self._began_at

    async def send_on_time(self, calls: Iterable[Call]) -> None:
        """Sends each call at its time, as an open loop. The calls must be in order of time."""
        async with asyncio.TaskGroup() as group:
            for call in calls:
                # Even a sleep of no time waits for every open stream, so late calls go together.
                if call.at_s > self.now_s:
                    await asyncio.sleep(call.at_s - self.now_s)
                group.create_task(self.ask(call))

    async def send_in_turn(self, calls: Iterable[Call], start_s: float = 0.0) -> None:
        """Sends each call when the one before has ended, as one caller of a closed loop."""
        await asyncio.sleep(start_s - self.now_s)
        for call in calls:
            reply = await self.ask(replace(call, at_s=self.now_s))
            if not reply.is_served:
                await asyncio.sleep(PAUSE_AFTER_ERROR_S)

    async def ask(self, call: Call) -> Reply:
        self.worst_delay_s = max(self.worst_delay_s, self.now_s - call.at_s)
        reply = Reply(
            call=call,
            token_times=[],
            prompt_tokens=call.prompt_tokens,
            output_tokens=0,
            ended_at_s=call.at_s,
            ending="cut off",
        )
        self.open.append(call)
        try:
            await self._listen(reply)
        except RefusedError as error:
            reply.ending = "refused" if error.status in OVERLOAD_STATUSES else "failed"
            reply.error = str(error)
        except UnreachableError as error:
            reply.ending, reply.error = "failed", str(error)
        finally:
            reply.ended_at_s = reply.token_times[-1] if reply.ending == "finished" else self.now_s
            self.open.remove(call)
            self.replies.append(reply)
        return reply

    async def _listen(self, reply: Reply) -> None:
        is_whole = False
        async with contextlib.aclosing(self._server.stream(reply.call, self._salt)) as pieces:
            async for piece in pieces:
                if isinstance(piece, Usage):
                    reply.prompt_tokens, reply.output_tokens = piece
                    continue
                if piece.has_text or piece.is_last:
                    reply.token_times.append(self.now_s)
                reply.output_tokens += piece.has_text
                is_whole |= piece.is_last
        if not is_whole:
            raise UnreachableError("the stream ended with no finish reason")
        reply.ending = "finished"


async def replay(server: ServerClient, calls: list[Call]) -> list[Reply]:
    """Sends each call at its time. The replies are in the order of the calls."""
    run = Run(server)
    await run.send_on_time(sorted(calls, key=lambda call: call.at_s))
    by_call = {id(reply.call): reply for reply in run.replies}
    return [by_call[id(call)] for call in calls]
