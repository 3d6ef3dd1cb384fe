"""The transport that always works: the bytes follow the frame, through pinned memory on a GPU."""

import math

import numpy as np

from hotstage.kv_transfer.layout import KVMemory
from hotstage.kv_transfer.pieces import layers_of, piece_bytes, seal, shape_of, verify
from hotstage.kv_transfer.shm import host_checksum
from hotstage.net import Connection, deadline
from hotstage.protos.transfer_pb2 import Frame, Piece


class Tcp:
    name = "tcp"
    cure = "Check the memory of both hosts and their GPUs, and the network between them."

    def __init__(self, kv: KVMemory) -> None:
        self._kv = kv
        self.piece_bytes = piece_bytes(kv.layout, stays_on_gpu=False)

    async def metadata(self) -> bytes:
        return b""

    async def send(self, piece: Piece, connection: Connection) -> None:
        data = self._kv.read(layers_of(piece), list(piece.producer_blocks))
        seal(piece, host_checksum(data))
        connection.send(Frame(piece=piece), data.ravel().data)

    async def connect(self, metadata: bytes) -> "TcpReader":
        return TcpReader(self._kv)

    def close(self) -> None:
        pass


class TcpReader:
    def __init__(self, kv: KVMemory) -> None:
        self._kv = kv

    async def copy(self, piece: Piece, connection: Connection, blocks: list[int]) -> None:
        shape = shape_of(piece, self._kv.layout)
        async with deadline():
            payload = await connection.read(math.prod(shape))
        data = np.frombuffer(payload, np.uint8).reshape(shape)
        verify(piece, host_checksum(data))
        self._kv.write(layers_of(piece), blocks, data)

    async def close(self) -> None:
        pass
