"""NCCL's process group, with gloo moving the bytes between the ranks' processes.

As in torch, a collective runs on the group's own stream, after the work so far of the caller's.
Its result arrives late, unless the caller's stream waits for it.
"""

import types
from datetime import timedelta
from functools import partial

import torch

from tests.support.cuda import device
from tests.support.cuda.streams import CudaError, Work
from tests.support.cuda.tensors import DeviceTensor, blocks_of

c10d = torch._C._distributed_c10d
TIMEOUT = timedelta(minutes=5)


class ProcessGroupNCCL:
    Options = types.SimpleNamespace

    def __init__(self, store, rank, size, options):
        self._store, self._rank, self._size = store, rank, size
        self._gloo = None
        self._stream = device.current().scheduler.new_stream()

    def broadcast(self, tensors, options):
        (tensor,) = tensors
        return self._collective(
            "broadcast", tensor, [tensor], lambda every: every[options.rootRank]
        )

    def _allgather_base(self, output, own, options=None):
        return self._collective("all-gather", own, [output], torch.flatten)

    def gather(self, outputs, inputs, options):
        (own,) = inputs
        return self._collective("gather", own, outputs[0] if outputs else [], torch.flatten)

    def alltoall_base(self, output, own, output_splits, input_splits, options=None):
        assert not output_splits + input_splits, "The stand-in has only equal splits."
        rank, size = self._rank, self._size
        return self._collective(
            "all-to-all", own, [output], lambda every: every.view(size, size, -1)[:, rank].flatten()
        )

    def _collective(self, name, own, outputs, select):
        """`select` takes every rank's input, as [ranks, bytes], and gives the outputs' bytes."""
        if not all(isinstance(t, DeviceTensor) and t.is_contiguous() for t in [own, *outputs]):
            raise ValueError("Tensors must be CUDA and contiguous")
        card = device.current()
        card.collectives += 1
        caller = card.scheduler.current_stream()
        self._connect(is_capturing=caller.capture is not None)
        arrived = []
        exchange = partial(self._exchange, name, _bytes_of(own), arrived)
        deliver = partial(_deliver, arrived, select, list(map(_bytes_of, outputs)))
        stream = self._stream if caller.capture is None else caller
        if stream is not caller:
            stream.wait_stream(caller)
        stream.put(Work(name, exchange, blocks_of(own), may_block=True, is_exchange=True))
        stream.put(Work(name, deliver, blocks_of(outputs)))
        return Pending(None if stream is caller else stream.record_event(), [own, *outputs])

    def _connect(self, is_capturing):
        """NCCL makes its communicator at the first collective."""
        if self._gloo is not None:
            return
        if is_capturing:
            raise CudaError("NCCL cannot connect while a graph is being captured.")
        self._store.set(f"card of {self._rank}", str(device.current().card))
        cards = {self._store.get(f"card of {rank}") for rank in range(self._size)}
        if len(cards) < self._size:
            raise RuntimeError("NCCL error: Duplicate GPU detected")
        options = c10d.ProcessGroupGloo._Options()
        options._devices = [c10d.ProcessGroupGloo.create_device("127.0.0.1")]
        options._timeout = TIMEOUT
        self._gloo = c10d.ProcessGroupGloo(self._store, self._rank, self._size, options)

    def _exchange(self, name, own, arrived):
        """NCCL would hang, or mix up the data, if the ranks were not in the same collective."""
        calls = self._from_every_rank(torch.tensor([sum(name.encode()), len(own)]))
        if (calls != calls[0]).any():
            raise CudaError("The ranks called different collectives, or gave different sizes.")
        if device.current().host.computes:
            arrived.append(self._from_every_rank(own))

    def _from_every_rank(self, own):
        every = own.new_empty(self._size * len(own))
        if len(own):
            self._gloo._allgather_base(every, own).wait()
        return every.view(self._size, len(own))


class Pending:
    """A collective under way. It keeps its tensors allocated until it is waited for."""

    def __init__(self, event, tensors):
        self._event = event
        self._tensors = tensors

    def wait(self):
        if self._event is not None:
            self._event.wait()
        self._tensors = []
        return True


def _bytes_of(tensor):
    return tensor.contents.flatten().view(torch.uint8)


def _deliver(arrived, select, outputs):
    parts = select(arrived.pop())
    if outputs:
        for output, part in zip(outputs, parts.split(list(map(len, outputs))), strict=True):
            output.copy_(part)
