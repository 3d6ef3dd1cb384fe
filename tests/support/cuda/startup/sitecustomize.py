"""Python runs this at its start if the folder is on PYTHONPATH, as `host.launcher` arranges.

The stand-in is installed only once torch is imported, so Ray's other processes stay small.
"""

import contextlib
from functools import partial

from wrapt import register_post_import_hook

from tests.support.cuda import Host, nvml
from tests.support.cuda.sizes import SMALL_SIZES

for_ever = contextlib.ExitStack()


def install(torch):
    from tests.support.cuda.patches import patched_torch

    for_ever.enter_context(patched_torch(Host.from_environment()))


def override(attributes, module):
    vars(module).update(attributes)


OVERRIDES = SMALL_SIZES | {
    "pynvml": nvml.functions(Host.from_environment()),
    # The launcher reads this from torch's files, which here are those of a CPU build.
    "hotstage.launch.nvml": {"_torch_cuda": lambda: nvml.CUDA_MAJOR},
}

register_post_import_hook(install, "torch")
for name, attributes in OVERRIDES.items():
    register_post_import_hook(partial(override, attributes), name)
