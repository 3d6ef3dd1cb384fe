"""Lets the rehearsal run on Triton 3.6, which is the version that comes with torch 2.11."""

import importlib.metadata
import os
from typing import Any


def mend_interpreter() -> None:
    """That version's interpreter fails on a loop whose bound is a kernel's argument.

    It calls int() on an array of one number, which numpy 2.4 refuses. Compiled kernels are sound.
    """
    is_interpreting = os.environ.get("TRITON_INTERPRET") == "1"
    if not is_interpreting or not importlib.metadata.version("triton").startswith("3.6."):
        return
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index
