"""What this machine, or the container that we are in, has to offer."""

import os
from dataclasses import dataclass
from pathlib import Path

import psutil

from hotstage.launch.nvml import Gpu

CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True, slots=True, kw_only=True)
class Machine:
    cores: int
    memory_bytes: int  # Free now, or the container's limit if that is less.
    gpus: tuple[Gpu, ...] = ()  # Those chosen for the workers. With none, they run on the CPU.


def survey() -> Machine:
    return Machine(cores=usable_cores(), memory_bytes=usable_memory())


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
