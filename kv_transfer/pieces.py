"""KV travels in pieces: small enough that copying one does not hold up the event loop."""

from collections.abc import Iterator

import xxhash

from hotstage.kv_transfer.layout import Bytes, KVLayout
from hotstage.protos.worker_pb2 import Piece

MAX_PIECE_BYTES = 2 << 20


def cut(layout: KVLayout, layers: range, blocks: list[int]) -> Iterator[Piece]:
    """Several whole layers to a piece if they fit, or else several pieces to a layer."""
    most_blocks = max(1, MAX_PIECE_BYTES // layout.block_bytes)
    most_layers = max(1, most_blocks // len(blocks))
    for first_layer in layers[::most_layers]:
        for first_block in range(0, len(blocks), most_blocks):
            yield Piece(
                first_layer=first_layer,
                layers=min(most_layers, layers.stop - first_layer),
                first_block=first_block,
                holder_blocks=blocks[first_block : first_block + most_blocks],
            )


def layers_of(piece: Piece) -> slice:
    return slice(piece.first_layer, piece.first_layer + piece.layers)


def checksum(piece: Piece, data: Bytes) -> int:
    """Covers where the bytes belong, too."""
    return xxhash.xxh3_64_intdigest(data.data, seed=piece.first_layer << 32 | piece.first_block)
