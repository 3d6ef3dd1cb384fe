"""KV on a GPU. Other processes on the same host map it by CUDA IPC.

Copies run on a stream of their own, ahead of the model's kernels in priority, so a step goes on
while they do. Each takes well under a millisecond, and its caller waits for it.
"""

import contextlib
from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

from hotstage.kv_transfer.layout import Bytes, Handle, KVLayout
from hotstage.protos.transfer_pb2 import DeviceMemory, Export

WORD = torch.int64  # Indexing moves one element at a time, so make it a wide one.


class DeviceKV:
    """A pool in device memory, with one tensor for each tensor-parallel shard."""

    def __init__(self, layout: KVLayout, shards: list[Tensor], mapped: list[DeviceMemory]) -> None:
        """`mapped` describes the last shards, which other processes own."""
        self.layout = layout
        shape = (layout.layers, -1, layout.block_bytes // len(shards))
        self._shards = [shard.view(shape).view(WORD) for shard in shards]
        self._mapped = mapped
        self.data = shards[0].view(shape)  # This process's own: [layers, pool_blocks, shard bytes]
        self.blocks: int = self.data.shape[1]
        self.on_gpu = self.data.is_cuda
        self._device = self.data.device
        self._runtime = torch.get_device_module(self._device)
        self._stream = self._runtime.Stream(priority=-1)

    @classmethod
    def create(cls, layout: KVLayout, blocks: int, device: torch.device) -> Self:
        memory = torch.zeros(layout.size_bytes(blocks), dtype=torch.uint8, device=device)
        return cls(layout, [memory], mapped=[])

    def read(self, layers: slice, blocks: list[int]) -> Bytes:
        data = self.gather(layers, blocks)
        with self._copying():
            pinned = self._pinned(data.shape).copy_(data, non_blocking=True)
        return pinned.numpy()

    def write(self, layers: slice, blocks: list[int], data: Bytes) -> None:
        pinned = self._pinned(data.shape)
        pinned.numpy()[:] = data
        with self._copying():
            self._scatter(layers, blocks, pinned.to(self._device, non_blocking=True))

    def gather(self, layers: slice, blocks: list[int], into: Tensor | None = None) -> Tensor:
        with self._copying():
            index = torch.tensor(blocks, device=self._device)
            parts = [shard[layers].index_select(1, index) for shard in self._shards]
            words = torch.cat(parts, dim=2, out=None if into is None else into.view(WORD))
        return words.view(torch.uint8)

    def scatter(self, layers: slice, blocks: list[int], data: Tensor) -> None:
        with self._copying():
            self._scatter(layers, blocks, data)

    def checksum(self, data: Tensor) -> int:
        """Sums each 32-bit word times an odd number that tells its place, with wrap-around."""
        with self._copying():
            words = data.view(torch.int32).flatten()
            places = torch.arange(1, 2 * len(words), 2, device=self._device)
            return int((words * places).sum()) % 2**64

    def allocate(self, size_bytes: int) -> tuple[Tensor, int]:
        with self._copying():
            buffer = torch.zeros(size_bytes, dtype=torch.uint8, device=self._device)
        return buffer, buffer.data_ptr()

    def handle(self) -> Handle:
        # Mapped memory cannot be exported again, so the handles of its owners are passed on.
        shards = [_describe(self.data), *self._mapped]
        return Handle(Export(layout=str(self.layout), shards=shards), descriptors=[])

    def peer(self, handle: Handle) -> Self:
        mapped = list(handle.export.shards)
        if not mapped:
            raise ValueError("this pool is on a GPU, and that one is not")
        return type(self)(self.layout, list(map(_map, mapped)), mapped)

    def joined(self, others: list[Handle]) -> Self:
        mapped = [handle.export.shards[0] for handle in others]
        shards = [self.data, *map(_map, mapped)]
        return type(self)(self.layout.joined(len(shards)), shards, mapped)

    def _scatter(self, layers: slice, blocks: list[int], data: Tensor) -> None:
        index = torch.tensor(blocks, device=self._device)
        parts = data.view(WORD).chunk(len(self._shards), dim=2)
        for shard, part in zip(self._shards, parts, strict=True):
            shard[layers].index_copy_(1, index, part)

    def _pinned(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=torch.uint8, pin_memory=self.on_gpu)  # torch pools these.

    @contextlib.contextmanager
    def _copying(self) -> Iterator[None]:
        with self._runtime.stream(self._stream):
            yield
            done = self._runtime.Event()
            done.record(self._stream)
            done.synchronize()


def _describe(memory: Tensor) -> DeviceMemory:
    _, handle, size, offset, counter, counter_offset, *_ = memory.untyped_storage()._share_cuda_()
    return DeviceMemory(
        handle=handle,
        size_bytes=size,
        offset_bytes=offset,
        counter_handle=counter,
        counter_offset=counter_offset,
    )


def _map(memory: DeviceMemory) -> Tensor:
    """Maps the memory into this process's device, which reaches another card by peer access."""
    storage = torch.UntypedStorage._new_shared_cuda(
        torch.cuda.current_device(),
        memory.handle,
        memory.size_bytes,
        memory.offset_bytes,
        memory.counter_handle,
        memory.counter_offset,
        b"",  # No event to wait for: the producer says when each layer is stored.
        False,
    )
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
