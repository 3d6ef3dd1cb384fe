"""KV in memory that other workers on the same host can map.

The memory has no name: peers get its file descriptor through a Unix socket. So however a
worker ends, the kernel takes the memory back and nothing is left behind.
"""

import asyncio
import contextlib
import mmap
import os
import socket
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from hotstage.kv_transfer.layout import Bytes, KVLayout

CONNECT_TIMEOUT_S = 5.0


class SharedKV:
    """KV memory on the host. `data` is [layers, pool_blocks, block_bytes]."""

    def __init__(self, layout: KVLayout, file: BinaryIO, access: int) -> None:
        self.layout = layout
        self.file = file
        mapping = mmap.mmap(file.fileno(), length=0, access=access)
        self.data = np.frombuffer(mapping, np.uint8).reshape(layout.layers, -1, layout.block_bytes)
        self.blocks: int = self.data.shape[1]

    @classmethod
    def create(cls, layout: KVLayout, blocks: int) -> Self:
        file = _anonymous_file()
        file.truncate(layout.size_bytes(blocks))
        return cls(layout, file, mmap.ACCESS_WRITE)

    @classmethod
    def attach(cls, layout: KVLayout, pool_socket: str) -> Self:
        """Map a peer's memory, read-only. Raises OSError if that peer is not on this host."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(CONNECT_TIMEOUT_S)
            connection.connect(pool_socket)
            _, descriptors, _, _ = socket.recv_fds(connection, bufsize=1, maxfds=1)
        if not descriptors:
            raise ConnectionError(f"{pool_socket} sent no memory")
        with os.fdopen(descriptors[0], "rb") as file:
            return cls(layout, file, mmap.ACCESS_READ)

    def read(self, layers: slice, blocks: list[int]) -> Bytes:
        return self.data[layers].take(blocks, axis=1)

    def write(self, layers: slice, blocks: list[int], data: Bytes) -> None:
        self.data[layers, blocks] = data

    @contextlib.asynccontextmanager
    async def shared(self) -> AsyncIterator[str]:
        """Let this user's other processes attach. Yields the path of the socket."""
        with (
            tempfile.TemporaryDirectory(prefix="hotstage-kv-") as private_folder,
            socket.socket(socket.AF_UNIX) as listener,
        ):
            path = str(Path(private_folder, "pool"))
            listener.bind(path)
            listener.listen()
            listener.setblocking(False)
            loop = asyncio.get_running_loop()
            loop.add_reader(listener, self._hand_out, listener)
            try:
                yield path
            finally:
                loop.remove_reader(listener)

    def _hand_out(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError), listener.accept()[0] as peer:  # The peer may be gone.
            socket.send_fds(peer, [b"\0"], [self.file.fileno()])


def _anonymous_file() -> BinaryIO:
    # A memfd is not charged to /dev/shm, which is 64 MB in a default container.
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("hotstage-kv"), "r+b")
    return tempfile.TemporaryFile()
