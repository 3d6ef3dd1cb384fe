"""Frames over a TCP connection, each with its length before it. Every wait has a deadline."""

import asyncio

from google.protobuf.message import DecodeError

from hotstage.protos.worker_pb2 import Frame

HEARTBEAT_S = 1.0
SILENCE_LIMIT_S = 10.0
MAX_FRAME_BYTES = 1 << 20
LENGTH_BYTES = 4


class TransferError(Exception):
    """The peer refused, stalled, hung up or sent nonsense."""


class Wire:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def write(self, frame: Frame, payload: bytes | memoryview = b"") -> None:
        if not self._writer.is_closing():
            encoded = frame.SerializeToString()
            self._writer.writelines([len(encoded).to_bytes(LENGTH_BYTES), encoded, payload])

    async def send(self, frame: Frame, payload: bytes | memoryview = b"") -> None:
        self.write(frame, payload)
        try:
            async with asyncio.timeout(SILENCE_LIMIT_S):
                await self._writer.drain()
        except OSError as error:
            raise TransferError(f"the peer stopped reading ({error!r})") from None

    async def receive(self, kind: str) -> Frame:
        """The next frame other than a heartbeat, which must be of this kind."""
        while True:
            frame = await self._read_frame()
            received = frame.WhichOneof("kind")
            if received == kind:
                return frame
            if received == "refusal":
                raise TransferError(frame.refusal)
            if received is not None:
                raise TransferError(f"expected a {kind} frame and got a {received} frame")

    async def read(self, size: int) -> bytes:
        try:
            async with asyncio.timeout(SILENCE_LIMIT_S):
                return await self._reader.readexactly(size)
        except TimeoutError:
            raise TransferError(f"the peer was silent for {SILENCE_LIMIT_S:g} s") from None
        except (OSError, asyncio.IncompleteReadError):
            raise TransferError("the peer hung up") from None

    def close(self) -> None:
        if self._writer.transport.get_write_buffer_size():
            self._writer.transport.abort()  # A stalled peer would keep the socket open for ever.
        else:
            self._writer.close()

    async def _read_frame(self) -> Frame:
        size = int.from_bytes(await self.read(LENGTH_BYTES))
        if size > MAX_FRAME_BYTES:
            raise TransferError(f"a frame of {size} bytes is too long")
        try:
            return Frame.FromString(await self.read(size))
        except DecodeError:
            raise TransferError("a frame is corrupt") from None
