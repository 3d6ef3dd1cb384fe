"""A strict stand-in for `torch.cuda`, so that code for a GPU can be tested without one.

Tensors on the device `cuda` keep their values in host memory, and Triton's interpreter runs the
kernels. What the stand-in adds is the ways in which a real card punishes a mistake:

    streams.py   Work is queued, and runs late and in an order that a seed chooses. Waits are
                 counted, and the first fault spoils everything after it.
    memory.py    New memory holds poison, freed memory must not be used, and a card's memory runs
                 out, counting every process that uses the card.
    segments.py  Memory is fragmented as torch's allocator would leave it.
    tensors.py   The host sees no value without a copy. Pinned memory is poisoned when it is read
                 or reused before its copy has run. Pools are shared by IPC handles.
    graphs.py    A graph replays the addresses that it recorded, and nothing may wait in a capture.
    kernels.py   A kernel may touch only the memory of its arguments.
    nccl.py      Collectives run on a stream of their own, between real processes.
    nvml.py      The launcher sees the cards, and the memory that is free on each.

It says nothing about speed, about the code that Triton compiles, or about the driver.

    with installed(Host(folder)) as device:          # In this process, as the fixture `cuda` does.
        ...
    serving(folder, under=launcher(Host(folder)))    # In a command, and in all that it starts.
"""

import contextlib

from tests.support.cuda.host import Card, Host, launcher
from tests.support.cuda.sizes import scaled_down

__all__ = ["Card", "Host", "installed", "launcher", "run_installed"]


@contextlib.contextmanager
def installed(host):
    """Yields a function that returns this process's `Device`, which counts waits and bytes."""
    # Imported here, so that a process that never uses torch does not wait for it.
    from tests.support.cuda.patches import patched_torch

    sizes = scaled_down() if host.computes else contextlib.nullcontext()
    with patched_torch(host) as current_device, sizes:
        yield current_device


def run_installed(host, target, *arguments):
    """The entry point of a child process that uses the stand-in."""
    with installed(host):
        target(*arguments)
