"""Checks that torch, the driver and Triton can run on a GPU, before a worker finds out slowly."""

import importlib.util
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from hotstage.errors import SetupError
from hotstage.launch.nvml import Driver

OLDEST_DRIVERS = {12: 525, 13: 580}  # For each major version of CUDA.
COMPILE_LIMIT_S = 60.0


def check_torch(driver: Driver) -> None:
    reinstall = (
        f"install a build of torch for CUDA {driver.cuda} "
        "(https://pytorch.org/get-started/locally has the command)"
    )
    if driver.torch_cuda is None:
        raise SetupError(
            "This machine has NVIDIA GPUs, but its torch is a CPU build. "
            f"Uninstall torch and {reinstall}, or use --device cpu."
        )
    if driver.torch_cuda > driver.cuda:
        oldest = OLDEST_DRIVERS.get(driver.torch_cuda)
        update = f"Update the driver to {oldest} or later" if oldest else "Update the driver"
        raise SetupError(
            f"torch is built for CUDA {driver.torch_cuda}, but NVIDIA's driver {driver.version} "
            f"runs only up to CUDA {driver.cuda}. {update}, or {reinstall}, or use --device cpu."
        )


def check_triton() -> None:
    """Checks that Triton can build the C extension with which it launches its kernels."""
    if importlib.util.find_spec("triton") is None:
        raise SetupError("The cuda back end needs Triton. Run pip install triton.")
    compiler = shutil.which(os.environ.get("CC") or shutil.which("gcc") or "clang")
    if compiler is None:
        raise SetupError("Triton needs a C compiler. Install gcc, or name a compiler in CC.")
    headers = sysconfig.get_path("include")
    trial = subprocess.run(
        [compiler, "-fsyntax-only", f"-I{headers}", "-x", "c", "-"],
        input=b"#include <Python.h>\n",
        capture_output=True,
        timeout=COMPILE_LIMIT_S,
    )
    if trial.returncode:
        raise SetupError(
            f"Triton needs the headers of Python and of the C library, and {compiler} cannot "
            "compile Python.h. Install them (on Debian or Ubuntu: python3-dev and libc6-dev)."
        )


def check_triton_cache() -> None:
    """Checks that Triton can write its cache. It runs in the worker, whose home may differ."""
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    cache = Path(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton/cache"))
    try:
        cache.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache).close()
    except OSError as error:
        raise SetupError(
            f"Triton cannot keep its kernels in {cache}: {error.strerror}. "
            "Set TRITON_CACHE_DIR to a folder that it can write in."
        ) from None
