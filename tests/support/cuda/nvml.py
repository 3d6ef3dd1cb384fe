"""What NVML, through which the launcher surveys a host, says about the stand-in's cards."""

from types import SimpleNamespace

from tests.support.cuda.host import uuid_of

DRIVER_VERSION, CUDA_MAJOR = "580.65.06", 13
MIG_DISABLED = 0


def functions(host):
    """Replacements for those of pynvml. A card's handle is its index."""

    def memory(card, version=None):
        total, free = host.cards[card].memory_bytes, host.free_bytes(card)
        return SimpleNamespace(total=total, reserved=0, free=free, used=total - free)

    return {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: DRIVER_VERSION,
        "nvmlSystemGetCudaDriverVersion_v2": lambda: 1000 * CUDA_MAJOR,
        "nvmlDeviceGetCount": lambda: len(host.cards),
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": uuid_of,
        "nvmlDeviceGetName": lambda card: host.cards[card].name,
        "nvmlDeviceGetMigMode": lambda card: [MIG_DISABLED, MIG_DISABLED],
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetCudaComputeCapability": lambda card: tuple(host.cards[card].capability),
    }
