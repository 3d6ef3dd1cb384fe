"""Smaller sizes for the engine's start-up, since the interpreter takes milliseconds for a row."""

import contextlib
import importlib
import sys
from unittest import mock

SMALL_SIZES = {
    "hotstage.engine.cuda.graphs": {"GRAPH_ROWS": (1, 4, 8)},
    "hotstage.engine.cuda.products": {"TUNED_ROWS": (16, 32)},
}


@contextlib.contextmanager
def scaled_down():
    """For a process that has imported the engine, whose modules import each other's constants."""
    importlib.import_module("hotstage.engine.cuda.engine")
    sizes = {name: size for module in SMALL_SIZES.values() for name, size in module.items()}
    engine = [module for name, module in sys.modules.items() if name.startswith("hotstage.engine")]
    with contextlib.ExitStack() as stack:
        for module in engine:
            for name in sizes.keys() & vars(module).keys():
                stack.enter_context(mock.patch.object(module, name, sizes[name]))
        yield
