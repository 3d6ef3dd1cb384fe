"""What this machine, or the container that we are in, has to offer."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True, slots=True)
class Gpu:
    memory_bytes: int  # Free now.
    generation: int  # The major number of its compute capability.


@dataclass(frozen=True, slots=True, kw_only=True)
class Machine:
    cores: int
    memory_bytes: int  # Free now, or the container's limit if that is less.
    gpus: tuple[Gpu, ...] = ()


def survey(look_for_gpus: bool) -> Machine:
    return Machine(
        cores=usable_cores(),
        memory_bytes=usable_memory(),
        gpus=_gpus() if look_for_gpus else (),
    )


def usable_cores(cgroup: Path = CGROUP) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = allowed or 1
    version_1 = _numbers(cgroup / "cpu/cpu.cfs_quota_us") + _numbers(
        cgroup / "cpu/cpu.cfs_period_us"
    )
    match _numbers(cgroup / "cpu.max") or version_1:
        case [quota, period]:
            # Rounded down: a thread that is throttled holds up the whole step.
            return max(1, min(cores, quota // period))
        case _:
            return cores


def usable_memory(cgroup: Path = CGROUP) -> int:
    limits = _numbers(cgroup / "memory.max") + _numbers(cgroup / "memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *limits])


def _numbers(path: Path) -> list[int]:
    """The numbers in a cgroup file. "max" and -1, which mean no limit, are left out."""
    words = path.read_text().split() if path.is_file() else []
    return [int(word) for word in words if word.isdigit()]


def _gpus() -> tuple[Gpu, ...]:
    if shutil.which("nvidia-smi") is None:
        return ()  # Spares a machine with no GPU the seconds that torch takes to import.
    import torch

    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    # Read through NVML, since asking CUDA would leave a context of the launcher's on each card.
    return tuple(
        Gpu(card.total_memory - torch.cuda.device_memory_used(index), generation=card.major)
        for index, card in enumerate(cards)
    )
