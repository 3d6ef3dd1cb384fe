"""Turns the errors that torch, Triton and NCCL raise at start-up into a cause and a cure."""

import contextlib
import traceback
from collections.abc import Iterator

from hotstage.errors import SetupError

QUOTED_CHARACTERS = 240  # torch goes on for a paragraph, with advice that does not apply here.


@contextlib.contextmanager
def explained(kv_tokens: int) -> Iterator[None]:
    """Turns a known error into a SetupError. Any other passes through, since it may be a bug."""
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        explanation = _explain(error, kv_tokens)
        if explanation is None:
            raise
        cause, cure = explanation
        quoted = " ".join(str(error).split())[:QUOTED_CHARACTERS]
        raise SetupError(f"{cause} ({quoted}). {cure}") from error


def _explain(error: Exception, kv_tokens: int) -> tuple[str, str] | None:
    message = str(error).lower()
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = {frame.f_globals.get("__name__") for frame in frames}
    if "out of memory" in message or "cublas_status_alloc_failed" in message:
        return (
            "The worker's GPU ran out of memory",
            "Stop other programs that use this card (nvidia-smi lists them), or set "
            f"workers.kv_tokens to less than {kv_tokens}.",
        )
    if "triton.runtime.cache" in modules and isinstance(error, OSError):
        return (
            "Triton cannot write to its cache of compiled kernels",
            "Set TRITON_CACHE_DIR to a folder that this user can write to.",
        )
    if "triton.runtime.build" in modules:
        return (
            "Triton cannot build its kernel launcher with a C compiler",
            "Install one and Python's headers (on Debian, gcc and python3-dev), or name one in CC.",
        )
    if "libcuda.so" in message:
        return (
            "Triton cannot find the NVIDIA driver's library",
            "Add the folder that holds libcuda.so.1 to LD_LIBRARY_PATH.",
        )
    if "driver" in message and ("too old" in message or "insufficient" in message):
        return (
            "The NVIDIA driver is too old for this build of torch",
            "Update the driver, or install a torch that is built for an older CUDA.",
        )
    if "out of resource" in message:
        return (
            "A kernel does not fit this GPU at this model's shapes",
            "Use a GPU with more shared memory, or set workers.backend to reference.",
        )
    if "nccl error" in message:
        return (
            "NCCL cannot connect this worker's GPUs",
            "Set NCCL_DEBUG=WARN to see why; in a container, /dev/shm is often too small. "
            "Or remove workers.tensor_parallel.",
        )
    return None
