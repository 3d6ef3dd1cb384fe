"""The transport within a host: the consumer maps the producer's pool, and copies from it."""

import asyncio
import contextlib
import os
import socket
import tempfile
from pathlib import Path

from hotstage.kv_transfer.layout import Handle, KVMemory
from hotstage.kv_transfer.pieces import layers_of, piece_bytes, seal, verify
from hotstage.kv_transfer.stalls import STALL_LIMIT_S, Stalls
from hotstage.kv_transfer.transports.handles import receive_handle, send_handle
from hotstage.kv_transfer.transports.interface import OtherHostError, TransportError
from hotstage.net import Connection, PeerError
from hotstage.protos.transfer_pb2 import Frame, Piece

GPU_CURE = (
    "Workers of one host need peer access between their GPUs (see `nvidia-smi topo -p2p r`), "
    "and the same /dev/shm."
)
HOST_CURE = "Run the workers of one host as one user, with the same temporary folder."


class Mapped:
    """Hands out the pool's handle on a Unix socket, in a folder that only this user can enter."""

    def __init__(self, kv: KVMemory, stalls: Stalls) -> None:
        self.name = "cuda-ipc" if kv.on_gpu else "shm"
        self.cure = GPU_CURE if kv.on_gpu else HOST_CURE
        self.piece_bytes = piece_bytes(kv.layout, stays_on_gpu=kv.on_gpu)
        self._kv = kv
        self._stalls = stalls
        self._path = b""
        self._opened = contextlib.ExitStack()

    async def metadata(self) -> bytes:
        if not self._path:
            try:
                self._listen()
            except (OSError, RuntimeError) as error:
                raise TransportError(f"the producer cannot share its pool ({error})") from None
        return self._path

    async def send(self, piece: Piece, connection: Connection) -> None:
        data = self._kv.gather(layers_of(piece), list(piece.producer_blocks))
        seal(piece, self._kv.checksum(data))
        connection.send(Frame(piece=piece))

    async def connect(self, metadata: bytes) -> "MappedReader":
        if not os.path.exists(metadata):
            raise OtherHostError
        try:
            handle = await asyncio.to_thread(_fetch_handle, metadata)
            async with self._stalls.announced():
                theirs = await asyncio.to_thread(self._kv.peer, handle)
        except (TimeoutError, ConnectionError) as error:  # That says nothing of this transport.
            raise PeerError(f"the peer did not pass its pool's handle ({error})") from None
        except (OSError, RuntimeError, ValueError) as error:
            raise TransportError(f"the producer's pool cannot be mapped ({error})") from None
        return MappedReader(theirs, self._kv, self._stalls)

    def close(self) -> None:
        self._opened.close()

    def _listen(self) -> None:
        self._handle = self._kv.handle()
        folder = self._opened.enter_context(tempfile.TemporaryDirectory(prefix="hotstage-kv-"))
        listener = self._opened.enter_context(socket.socket(socket.AF_UNIX))
        path = bytes(Path(folder, "pool"))
        listener.bind(path)
        listener.listen()
        listener.setblocking(False)
        loop = asyncio.get_running_loop()
        loop.add_reader(listener, self._hand_out, listener)
        self._opened.callback(loop.remove_reader, listener)
        self._path = path

    def _hand_out(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError), listener.accept()[0] as peer:  # The peer may be gone.
            send_handle(peer, self._handle)


def _fetch_handle(path: bytes) -> Handle:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(STALL_LIMIT_S)
        connection.connect(path)
        return receive_handle(connection)


class MappedReader:
    def __init__(self, theirs: KVMemory, ours: KVMemory, stalls: Stalls) -> None:
        self._theirs: KVMemory | None = theirs
        self._ours = ours
        self._stalls = stalls

    async def copy(self, piece: Piece, connection: Connection, blocks: list[int]) -> None:
        if self._theirs is None:
            raise PeerError("the peer hung up")
        data = self._theirs.gather(layers_of(piece), list(piece.producer_blocks))
        verify(piece, self._ours.checksum(data))
        self._ours.scatter(layers_of(piece), blocks, data)

    async def close(self) -> None:
        """A GPU frees a dead worker's pool only when nobody maps it. Unmapping can be slow too."""
        async with self._stalls.announced():
            self._theirs = None
