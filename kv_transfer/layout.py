"""KV as a transfer sees it: opaque bytes for each layer of each block."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


@dataclass(frozen=True, slots=True, kw_only=True)
class KVLayout:
    """Two workers can exchange KV only if their layouts are equal."""

    layers: int
    block_bytes: int  # Of one block in one layer.
    contents: str  # Names the model, the number format and the order within a block.

    def size_bytes(self, blocks: int) -> int:
        return self.layers * blocks * self.block_bytes

    def __str__(self) -> str:
        return f"{self.contents}, {self.layers} layers of {self.block_bytes}-byte blocks"


class KVMemory(Protocol):
    """The memory behind a block pool."""

    layout: KVLayout
    blocks: int

    def read(self, layers: slice, blocks: list[int]) -> Bytes:
        """A contiguous copy: [layers, blocks, block_bytes]."""

    def write(self, layers: slice, blocks: list[int], data: Bytes) -> None:
        """The reverse of `read`."""
