"""Asks NVIDIA's driver about this host's GPUs.

It goes through NVML, since asking CUDA would leave a context on each card. `read_driver` is the
only place where the launcher or a starting worker learns about GPUs.
"""

import importlib.util
import runpy
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from hotstage.errors import SetupError

ANSWER_LIMIT_S = 60.0  # A driver that is not in persistence mode takes seconds to wake each card.
DEVICE_FILES = Path("/dev")
PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA_VENDOR_ID = "0x10de"


@dataclass(frozen=True, slots=True, kw_only=True)
class Gpu:
    index: int  # As nvidia-smi numbers it.
    uuid: str = ""
    name: str = "unknown"
    total_bytes: int = 0  # Less what the driver keeps for itself.
    free_bytes: int = 0
    capability: tuple[int, int] = (0, 0)
    fault: str | None = None  # Why no worker can use it. Its other fields may then be unknown.

    @property
    def used_bytes(self) -> int:
        return self.total_bytes - self.free_bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class Driver:
    gpus: tuple[Gpu, ...]  # All of them, whatever CUDA_VISIBLE_DEVICES says.
    version: str
    cuda: int  # The newest major version of CUDA that it runs.
    torch_cuda: int | None  # The major version that torch was built for; None in a CPU build.


def read_driver() -> Driver | None:
    """Returns None on a machine that was given no NVIDIA GPU."""
    answer: Future[Driver] = Future()

    def ask() -> None:
        try:
            answer.set_result(_ask_nvml())
        except Exception as error:
            answer.set_exception(error)

    # A call into a driver that hangs cannot be cancelled, so its thread must not block our exit.
    threading.Thread(target=ask, name="nvml", daemon=True).start()
    try:
        return answer.result(ANSWER_LIMIT_S)
    except TimeoutError:
        raise _no_answer(f"nothing within {ANSWER_LIMIT_S:.0f} s") from None
    except pynvml.NVMLError_LibraryNotFound:
        if not any(DEVICE_FILES.glob("nvidia[0-9]*")):
            return None
        raise SetupError(
            "This machine has NVIDIA GPUs, but the driver's libraries (libnvidia-ml.so.1 and "
            "libcuda.so.1) cannot be loaded. Add their folder to LD_LIBRARY_PATH (on GKE it is "
            "/usr/local/nvidia/lib64), or use --device cpu."
        ) from None
    except pynvml.NVMLError as error:
        if isinstance(error, pynvml.NVMLError_DriverNotLoaded) and not _has_nvidia_hardware():
            return None  # Machine images often come with the driver's libraries.
        raise _no_answer(str(error)) from None


def _ask_nvml() -> Driver:
    pynvml.nvmlInit()
    try:
        return Driver(
            gpus=tuple(_read_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())),
            version=pynvml.nvmlSystemGetDriverVersion(),
            # This variant asks libcuda, and so counts NVIDIA's forward compatibility package.
            cuda=pynvml.nvmlSystemGetCudaDriverVersion_v2() // 1000,
            torch_cuda=_torch_cuda(),
        )
    finally:
        pynvml.nvmlShutdown()


def _read_gpu(index: int) -> Gpu:
    known: dict[str, Any] = {"index": index}
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        known["uuid"] = pynvml.nvmlDeviceGetUUID(handle)
        known["name"] = pynvml.nvmlDeviceGetName(handle)
        if _is_in_mig_mode(handle):
            return Gpu(**known, fault="it is in MIG mode, and a worker needs a whole GPU")
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
        capability = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    except pynvml.NVMLError as error:
        return Gpu(**known, fault=f"the driver cannot describe it ({error})")
    total_bytes = memory.total - memory.reserved
    return Gpu(**known, total_bytes=total_bytes, free_bytes=memory.free, capability=capability)


def _is_in_mig_mode(handle: object) -> bool:
    try:
        current, _pending = pynvml.nvmlDeviceGetMigMode(handle)
    except pynvml.NVMLError_NotSupported:
        return False
    return bool(current == pynvml.NVML_DEVICE_MIG_ENABLE)


def _torch_cuda() -> int | None:
    """Reads torch's version file alone, since importing torch takes seconds."""
    torch = importlib.util.find_spec("torch")
    assert torch
    assert torch.origin
    version = runpy.run_path(str(Path(torch.origin).with_name("version.py")))["cuda"]
    return int(version.partition(".")[0]) if version else None


def _has_nvidia_hardware() -> bool:
    vendors = PCI_DEVICES.glob("*/vendor")
    return any(vendor.read_text().strip() == NVIDIA_VENDOR_ID for vendor in vendors)


def _no_answer(cause: str) -> SetupError:
    return SetupError(
        f"NVIDIA's driver does not answer (NVML says: {cause}). Repair it until nvidia-smi works "
        "(after a driver update, that takes a reboot), or use --device cpu."
    )
