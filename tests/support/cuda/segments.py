"""How torch's caching allocator cuts large blocks out of the segments that it takes from a card.

A block takes the smallest free piece that holds it. A segment goes back to the card only when all
of it is free, so one block that lives long keeps the holes around it from every other use.
"""

from dataclasses import dataclass

from tests.support.cuda.host import MIB

SMALL_BYTES = MIB  # Blocks up to this size have segments of their own kind, and are only counted.
SHARED_BELOW_BYTES, SHARED_SEGMENT_BYTES = 10 * MIB, 20 * MIB


@dataclass(eq=False)
class Piece:
    size_bytes: int
    is_free: bool = True


class Segments:
    def __init__(self):
        self._segments = []  # Each one's stream, and its pieces in order.

    @property
    def size_bytes(self):
        return sum(piece.size_bytes for _, pieces in self._segments for piece in pieces)

    def add(self, size_bytes, stream):
        self._segments.append((stream, [Piece(size_bytes)]))

    def take(self, size_bytes, stream):
        """None if no piece is large enough. A piece is given back by marking it free."""
        fitting = []
        for owner, pieces in self._segments:
            if owner is stream and any(piece.is_free for piece in pieces):
                pieces[:] = _merged(pieces)
                fitting += [(p, pieces) for p in pieces if p.is_free and p.size_bytes >= size_bytes]
        if not fitting:
            return None
        piece, pieces = min(fitting, key=lambda found: found[0].size_bytes)
        if (rest := piece.size_bytes - size_bytes) > SMALL_BYTES:
            pieces.insert(pieces.index(piece) + 1, Piece(rest))
            piece.size_bytes = size_bytes
        piece.is_free = False
        return piece

    def release_the_free(self):
        self._segments = [
            (stream, pieces)
            for stream, pieces in self._segments
            if not all(piece.is_free for piece in pieces)
        ]


def _merged(pieces):
    merged = []
    for piece in pieces:
        if merged and merged[-1].is_free and piece.is_free:
            merged[-1].size_bytes += piece.size_bytes
        else:
            merged.append(piece)
    return merged
