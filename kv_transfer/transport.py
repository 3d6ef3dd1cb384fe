"""A way for a piece's bytes to get from one pool to another. Its frame always comes over TCP."""

from typing import Protocol

from hotstage.net import Connection, PeerError
from hotstage.protos.transfer_pb2 import Piece


class TransportError(PeerError):
    """This transport does not work between these two workers. A slower one may."""


class OtherHostError(TransportError):
    """It needs both workers on one host. That is no fault, and no cause for a warning."""


class Source(Protocol):
    """One producer's KV, as a consumer reaches it."""

    async def copy(self, piece: Piece, connection: Connection, blocks: list[int]) -> None:
        """Check the piece's bytes, and put them into these blocks."""

    async def close(self) -> None:
        """Let go of the producer's memory, even if a pull still refers to this."""


class Transport(Protocol):
    name: str
    cure: str  # What an operator can do if it fails.
    piece_bytes: int

    async def door(self) -> bytes:
        """As a producer: what a consumer must know in order to `reach` this worker."""

    async def send(self, piece: Piece, connection: Connection) -> None:
        """As a producer: seal the piece, and send its frame."""

    async def reach(self, door: bytes) -> Source: ...

    def close(self) -> None: ...
