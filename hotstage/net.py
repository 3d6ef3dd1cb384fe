"""Addresses, and the connections between our own processes.

Those carry protobuf messages over plain TCP, each with its length before it. Python's gRPC
spends several times as much CPU on a message, mostly in waking its threads.
"""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

MessageType = TypeVar("MessageType", bound=Message)

LENGTH_BYTES = 4
MAX_MESSAGE_BYTES = 64 << 20
MAX_UNSENT_BYTES = 256 << 20
SILENCE_LIMIT_S = 10.0


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family)


class PeerError(Exception):
    """The peer refused, stalled, hung up or sent nonsense."""


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def send(self, message: Message, payload: bytes | memoryview = b"") -> None:
        """Never waits. A peer that falls too far behind is hung up on."""
        transport = self._writer.transport
        if transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            transport.abort()
        if not transport.is_closing():
            encoded = message.SerializeToString()
            transport.write(len(encoded).to_bytes(LENGTH_BYTES) + encoded)
            transport.write(payload)

    async def drain(self) -> None:
        try:
            async with asyncio.timeout(SILENCE_LIMIT_S):
                await self._writer.drain()
        except OSError as error:
            raise PeerError(f"the peer stopped reading ({error!r})") from None

    async def receive(self, kind: type[MessageType]) -> MessageType:
        size = int.from_bytes(await self.read(LENGTH_BYTES))
        if size > MAX_MESSAGE_BYTES:
            raise PeerError(f"a message of {size} bytes is too long")
        try:
            return kind.FromString(await self.read(size))
        except DecodeError:
            raise PeerError("a message is corrupt") from None

    async def read(self, size: int) -> bytes:
        try:
            return await self._reader.readexactly(size)
        except (OSError, asyncio.IncompleteReadError):
            raise PeerError("the peer hung up") from None

    def close(self) -> None:
        if self._writer.transport.get_write_buffer_size():
            self._writer.transport.abort()  # A stalled peer would keep the socket open for ever.
        else:
            self._writer.close()


async def connect(host: str, port: int) -> Connection:
    try:
        async with asyncio.timeout(SILENCE_LIMIT_S):
            return Connection(*await asyncio.open_connection(host, port))
    except OSError as error:
        raise PeerError(f"cannot connect to {host_and_port(host, port)} ({error!r})") from None


@contextlib.asynccontextmanager
async def deadline() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(SILENCE_LIMIT_S):
            yield
    except TimeoutError:
        raise PeerError(f"the peer was silent for {SILENCE_LIMIT_S:g} s") from None
