"""Keeps torch's GPU allocator to memory that other processes can map.

Peers and ranks map a worker's KV pool by CUDA IPC. Memory from the `cudaMallocAsync` back end
cannot be shared that way, and expandable segments only with a system call that containers forbid.
A pool is allocated once and for good, so neither setting would gain anything here.
"""

import logging
import os

from hotstage.errors import SetupError

log = logging.getLogger(__name__)

VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")  # The later one overrides.
UNSHAREABLE = ("expandable_segments:True", "backend:cudaMallocAsync")


def keep_memory_shareable() -> None:
    """Drops unshareable settings. Call it before torch is imported and chooses its allocator."""
    shareable = None
    for variable in VARIABLES:
        settings = os.environ.get(variable, "").replace(" ", "").split(",")
        if dropped := [setting for setting in settings if setting in UNSHAREABLE]:
            kept = [setting for setting in settings if setting and setting not in dropped]
            shareable = os.environ[variable] = ",".join([*kept, "expandable_segments:False"])
            log.info("Ignoring %s in %s, so that peers can map the KV pool.", dropped, variable)
    if shareable is None:
        return

    import torch

    if torch.cuda.get_allocator_backend() != "native":
        raise SetupError(
            "torch was imported with the cudaMallocAsync allocator, whose memory other workers "
            f"cannot map. Remove backend:cudaMallocAsync from {' and '.join(VARIABLES)}."
        )
    # If torch was imported earlier, it may have read the variables already.
    torch._C._accelerator_setAllocatorSettings(shareable)
