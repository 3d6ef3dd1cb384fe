"""The inner loop of every product: a tile of running sums, held in registers.

A tile is a tuple with one vector for each row. Each sum takes its terms one after another, in
the order of the inner dimension, and never meets another sum. So a result cannot depend on how
many rows are computed together, nor on which tile or thread computes it.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from hotstage.engine.cpu import codegen
from hotstage.engine.cpu.codegen import I32, Builder, NumbaType, Value, VectorType, intrinsic
from hotstage.engine.cpu.target import TILE_ROWS, inline

Tile = Any


def for_any_height(compute: Callable[..., None], lanes: int) -> Callable[..., None]:
    """Turn `compute(tile, *arguments)` into `f(rows, *arguments)`, which starts from zeros.

    A tile's height must be a constant for its sums to stay in registers, so each height gets
    its own copy of the code.
    """
    one, two, three, four, five, six = (_zeros(rows + 1, lanes) for rows in range(TILE_ROWS))

    @inline
    def dispatch(rows: int, *arguments: Any) -> None:
        if rows == 6:
            compute(six(), *arguments)
        elif rows == 5:
            compute(five(), *arguments)
        elif rows == 4:
            compute(four(), *arguments)
        elif rows == 3:
            compute(three(), *arguments)
        elif rows == 2:
            compute(two(), *arguments)
        else:
            compute(one(), *arguments)

    return dispatch


def _zeros(rows: int, lanes: int) -> Callable[[], Tile]:
    tile = ir.ArrayType(ir.VectorType(codegen.F32, lanes), rows)(None)
    return intrinsic(lambda: (types.UniTuple(VectorType(lanes), rows), lambda builder: tile))


@intrinsic
def add_term(
    tile: NumbaType, left: NumbaType, at: NumbaType, stride: NumbaType, right: NumbaType
) -> Any:
    """tile[row] += left[at + row * stride] * right, where `right` is a vector."""

    def emit(
        builder: Builder, sums: Value, data: Value, at: Value, stride: Value, right: Value
    ) -> Value:
        starts = _row_starts(builder, at, stride, len(tile))
        factors = [codegen.read_floats(builder, left, data, start, 1) for start in starts]
        return _add_scaled(builder, sums, factors, right)

    return tile, emit


@intrinsic
def add_two_terms(
    tile: NumbaType,
    left: NumbaType,
    at: NumbaType,
    stride: NumbaType,
    panel: NumbaType,
    panel_at: NumbaType,
) -> Any:
    """tile[row] += the two numbers at left[at + row * stride], times two rows of a panel.

    In float32 the panel's two rows follow each other. In bf16 they are interleaved, so that
    each 32-bit word holds one column's pair: the form that a dot instruction takes, and that
    widens with one shift and one mask where there is none.
    """
    lanes = tile.dtype.lanes

    def emit(
        builder: Builder,
        sums: Value,
        data: Value,
        at: Value,
        stride: Value,
        panel_data: Value,
        panel_at: Value,
    ) -> Value:
        def read_pairs() -> Value:
            return codegen.read(builder, panel_data, panel_at, ir.VectorType(I32, lanes))

        def read_panel_row(term: int) -> Value:
            if codegen.is_bf16(panel):
                return (codegen.high_bf16 if term else codegen.low_bf16)(builder, read_pairs())
            row_at = builder.add(panel_at, panel_at.type(term * lanes))
            return codegen.read_floats(builder, panel, panel_data, row_at, lanes)

        # The registers are full: were LLVM to load a later term early, the sums would spill.
        starts = _row_starts(builder, at, stride, len(tile))
        if codegen.is_bf16(left):
            codegen.keep_loads_below(builder)
            factors = [codegen.read(builder, data, start, I32) for start in starts]
            return _add_dots(builder, sums, factors, read_pairs())
        for term in range(2):
            codegen.keep_loads_below(builder)
            right = read_panel_row(term)
            indices = [builder.add(start, start.type(term)) for start in starts]
            factors = [codegen.read_floats(builder, left, data, index, 1) for index in indices]
            sums = _add_scaled(builder, sums, factors, right)
        return sums

    return tile, emit


def _row_starts(builder: Builder, at: Value, stride: Value, rows: int) -> list[Value]:
    return [builder.add(at, builder.mul(stride, stride.type(row))) for row in range(rows)]


def _add_scaled(builder: Builder, sums: Value, factors: list[Value], right: Value) -> Value:
    rows = []
    for row, factor in zip(cgutils.unpack_tuple(builder, sums), factors, strict=True):
        left = codegen.broadcast(builder, factor, right.type.count)
        rows.append(codegen.multiply_add(builder, left, right, row))
    return cgutils.pack_array(builder, rows)


def _add_dots(builder: Builder, sums: Value, factors: list[Value], pairs: Value) -> Value:
    rows = []
    for row, factor in zip(cgutils.unpack_tuple(builder, sums), factors, strict=True):
        left = codegen.broadcast(builder, factor, pairs.type.count)
        rows.append(_dot(builder, row, pairs, left))
    return cgutils.pack_array(builder, rows)


def _dot(builder: Builder, *operands: Value) -> Value:
    """`dot_instruction` on vectors wider than a register, which LLVM cannot split by itself."""
    lanes = list(range(operands[0].type.count))
    if len(lanes) == 16:
        return dot_instruction(builder, *operands)
    low, high = (
        _dot(builder, *(codegen.shuffle(builder, operand, operand, half) for operand in operands))
        for half in (lanes[: len(lanes) // 2], lanes[len(lanes) // 2 :])
    )
    return codegen.shuffle(builder, low, high, lanes)


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's bf16 type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_BF16_REGISTER = ir.VectorType(_BFloat(), 32)


def dot_instruction(builder: Builder, sums: Value, left: Value, right: Value) -> Value:
    """vdpbf16ps: each of 16 sums gains the dot product of two bf16 pairs."""
    left, right = (builder.bitcast(words, _BF16_REGISTER) for words in (left, right))
    return codegen.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, left, right)
