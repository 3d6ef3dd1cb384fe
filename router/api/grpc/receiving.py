"""Reads the messages of calls, a bounded number at a time.

For a method that takes one message, gRPC would read and parse it before any of our code ran, for
any number of callers, with or without a key. So every method is registered as taking a stream of
bytes, which looks the same on the wire. Until a handler reads, flow control holds the sender back.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

import grpc
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message

from hotstage.router.api.grpc.wire import count_values
from hotstage.router.api.json_body import MAX_BODY_VALUES
from hotstage.router.api.limits import BODY_TIMEOUT_S, INLINE_BYTES, VALUE_BYTES, in_parsers_turn
from hotstage.router.errors import ApiError, ErrorKind
from hotstage.router.runtime.memory import Hold

# A message's size is known only once it has come, so reads are bounded by their number.
MAX_READS = 5
MAX_TENANT_READS = 3
MAX_KEYLESS_READS = 3
KEYLESS_TIMEOUT_S = 5.0
TURN_TIMEOUT_S = 0.25  # Well within the second that a probe usually has.
MAX_KEYLESS_BYTES = 4096

AnyMessage = TypeVar("AnyMessage", bound=Message)
Checked = TypeVar("Checked")


def add_service(server: grpc.aio.Server, service: Any, servicer: object) -> None:
    """Registers a service by its descriptor. Each method of `servicer` takes only the context."""

    def handler(method: Callable[[Any], Awaitable[Any]], streams: bool) -> Any:
        async def handle(_: object, context: Any) -> Any:
            return await method(context)

        make = (
            grpc.stream_stream_rpc_method_handler
            if streams
            else grpc.stream_unary_rpc_method_handler
        )
        return make(handle, response_serializer=lambda reply: reply.SerializeToString())

    handlers = {
        method.name: handler(getattr(servicer, method.name), method.server_streaming)
        for method in service.methods
        if hasattr(servicer, method.name)  # gRPC answers any other with UNIMPLEMENTED.
    }
    generic = grpc.method_handlers_generic_handler(service.full_name, handlers)
    server.add_generic_rpc_handlers([generic])


class KeyedReceiver:
    """Reads and parses the requests of callers whose key has been checked."""

    def __init__(self) -> None:
        self._reads = asyncio.Semaphore(MAX_READS)
        self._tenant_reads: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def read(
        self,
        context: Any,
        kind: type[AnyMessage],
        check: Callable[[AnyMessage], Checked],
        hold: Hold,
    ) -> Checked:
        """Returns the checked request. It holds a read slot until the message is parsed."""
        its_reads = self._tenant_reads.setdefault(hold.tenant, asyncio.Semaphore(MAX_TENANT_READS))
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S), its_reads, self._reads:
                encoded = await context.read()
                if not isinstance(encoded, bytes):
                    raise ApiError("The call has no request. Send one.")
                return await _parse(encoded, kind, check, hold)
        except TimeoutError:
            message = "The request did not arrive whole. Send it again."
            raise ApiError(message, ErrorKind.TIMEOUT) from None


async def _parse(
    encoded: bytes, kind: type[AnyMessage], check: Callable[[AnyMessage], Checked], hold: Hold
) -> Checked:
    """Parses a message within `hold`, as `parse_json` does a body."""
    size_bytes = len(encoded)
    hold.grow(size_bytes)
    try:
        if size_bytes > INLINE_BYTES // 8:  # A smaller one cannot have enough values to matter.
            values = await in_parsers_turn(size_bytes, lambda: _checked_values(encoded, kind))
            hold.grow(VALUE_BYTES * values)
        return await in_parsers_turn(size_bytes, lambda: check(kind.FromString(encoded)))
    except DecodeError:
        raise ApiError(f"The request is no {kind.__name__}. Check your stubs.") from None


def _checked_values(encoded: bytes, kind: type[Message]) -> int:
    descriptor = cast(Descriptor, kind.DESCRIPTOR)
    values = count_values(memoryview(encoded), descriptor, MAX_BODY_VALUES)
    if values > MAX_BODY_VALUES:
        raise ApiError("The request has too many items. Send less at once.", ErrorKind.TOO_LARGE)
    return values


class KeylessReceiver:
    """Reads the tiny messages of health or reflection. It takes none of the tenants' read slots."""

    def __init__(self) -> None:
        self._reads = asyncio.Semaphore(MAX_KEYLESS_READS)

    async def read(
        self, context: Any, kind: type[AnyMessage], unread: AnyMessage | None = None
    ) -> AnyMessage | None:
        """Returns None if no proper message comes soon.

        `unread` stands in for the message if silent callers hold every read slot.
        """
        try:
            async with asyncio.timeout(KEYLESS_TIMEOUT_S if unread is None else TURN_TIMEOUT_S):
                await self._reads.acquire()
        except TimeoutError:
            return unread
        try:
            async with asyncio.timeout(KEYLESS_TIMEOUT_S):
                encoded = await context.read()
            is_proper = isinstance(encoded, bytes) and len(encoded) <= MAX_KEYLESS_BYTES
            return kind.FromString(encoded) if is_proper else None
        except (TimeoutError, DecodeError):
            return None
        finally:
            self._reads.release()
