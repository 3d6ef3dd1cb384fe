"""Triton's launches on the stand-in card: queued, interpreted, and kept within their arguments."""

import threading
from functools import partial

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from tests.support.cuda import device
from tests.support.cuda.host import MIB
from tests.support.cuda.streams import CudaError
from tests.support.cuda.tensors import DeviceTensor, blocks_of, contents_of, launch

MAX_GRID = (2**31 - 1, 65_535, 65_535)
CACHE_FLUSH_BYTES = 256 * MIB  # The buffer with which `do_bench` empties the GPU's cache.

Builder = interpreter.InterpreterBuilder
plain_run = interpreter.InterpretedFunction.run
plain_load, plain_store = Builder.create_masked_load, Builder.create_masked_store
one_at_a_time = threading.Lock()  # The interpreter keeps its state in globals.
allowed_ranges = []  # The addresses that the running kernel was given.


def run(kernel, *arguments, grid, warmup, **options):
    tensors = [leaf for leaf in tree_leaves([arguments, options]) if torch.is_tensor(leaf)]
    blocks = blocks_of(tensors)
    interpret = partial(
        plain_run, kernel, *contents_of(arguments), grid=grid, warmup=warmup, **contents_of(options)
    )
    if not blocks:
        _checked(interpret, blocks)
        return
    if not all(isinstance(tensor, DeviceTensor) for tensor in tensors):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    if any(size > most for size, most in zip(grid, MAX_GRID, strict=False)):
        raise CudaError(f"The grid {grid} of {kernel.__name__} is too large.")
    launch(kernel.__name__, partial(_checked, interpret, blocks), tensors)


def load(builder, pointers, mask, *more, **options):
    _check_addresses(pointers, mask, "read")
    return plain_load(builder, pointers, mask, *more, **options)


def store(builder, pointers, value, mask, *more, **options):
    _check_addresses(pointers, mask, "wrote")
    return plain_store(builder, pointers, value, mask, *more, **options)


def do_bench(work, **options):
    """The time is drawn from the seed, so that each seed makes tuning choose other tiles."""
    own = device.current()
    cache = own.memory.allocate(CACHE_FLUSH_BYTES * (not own.host.computes))
    work()
    own.scheduler.synchronize()
    del cache
    return own.scheduler.random.uniform(0.01, 0.02)


def _checked(interpret, blocks):
    with one_at_a_time, np.errstate(all="ignore"):
        starts = [block.data.data_ptr() for block in blocks]
        allowed_ranges[:] = [(s, s + len(b.data)) for s, b in zip(starts, blocks, strict=True)]
        interpret()


def _check_addresses(pointers, mask, verb):
    used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if allowed_ranges and used.size:
        lowest, highest = int(used.min()), int(used.max())
        if not any(start <= lowest and highest < end for start, end in allowed_ranges):
            raise CudaError(f"An illegal memory access: it {verb} outside its arguments.")
