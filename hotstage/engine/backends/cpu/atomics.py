"""Counters that threads share inside a compiled call."""

from typing import Any

from numba import types

from hotstage.engine.backends.cpu import codegen
from hotstage.engine.backends.cpu.codegen import Builder, NumbaType, Value, intrinsic


@intrinsic
def increment(counters: NumbaType, index: NumbaType) -> Any:
    """Add one, and return the value from before."""

    def emit(builder: Builder, data: Value, index: Value) -> Value:
        return builder.atomic_rmw("add", builder.gep(data, [index]), index.type(1), "acq_rel")

    return types.int64, emit


@intrinsic
def observe(counters: NumbaType, index: NumbaType) -> Any:
    """Read a counter. All that its incrementers wrote before is then visible."""

    def emit(builder: Builder, data: Value, index: Value) -> Value:
        return builder.load_atomic(builder.gep(data, [index]), "acquire", align=8)

    return types.int64, emit


@intrinsic
def yield_core() -> Any:
    return types.void, lambda builder: codegen.call(builder, "sched_yield", codegen.I32)
