"""Python runs this at its start if the folder is on PYTHONPATH, as `host.launcher` arranges.

The stand-in is installed only once torch is imported, so Ray's other processes stay small.
"""

import contextlib
from functools import partial

from wrapt import register_post_import_hook

from tests.support.cuda import Host
from tests.support.cuda.sizes import SMALL_SIZES

for_ever = contextlib.ExitStack()


def install(torch):
    from tests.support.cuda.patches import patched_torch

    for_ever.enter_context(patched_torch(Host.from_environment()))


def shrink(sizes, module):
    vars(module).update(sizes)


register_post_import_hook(install, "torch")
for name, sizes in SMALL_SIZES.items():
    register_post_import_hook(partial(shrink, sizes), name)
