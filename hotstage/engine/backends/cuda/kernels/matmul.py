"""A matrix product whose every sum runs from the first term to the last.

cuBLAS cuts the sums of a small batch into parts, to keep the GPU busy, and so its results depend
on the batch. Here a small batch gets narrow tiles instead.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hotstage.engine.backends.cuda.kernels.dot import add_product
from hotstage.engine.weights.reader import Matrix


class Tile(NamedTuple):
    rows: int
    columns: int
    inner: int
    warps: int
    stages: int  # How many slices of `inner` are on their way from memory at once.


def multiply(operand: Tensor, matrix: Matrix, out: Tensor, tile: Tile, *, adds: bool) -> None:
    """out = operand @ matrix.T, or out += that. All three are contiguous."""
    (rows, inner), columns = operand.shape, len(matrix.numbers)
    # Rows vary fastest, so the programs that run together share their slices of the matrix.
    grid = (triton.cdiv(rows, tile.rows), triton.cdiv(columns, tile.columns))
    _multiply[grid](
        out,
        operand,
        matrix.numbers,
        matrix.scales,
        rows,
        columns,
        inner,
        int(adds),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        INNER=tile.inner,
        IS_RAGGED=inner % tile.inner != 0,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit(do_not_specialize=["rows", "adds"])
def _multiply(
    out: tl.tensor,
    operand: tl.tensor,
    matrix: tl.tensor,
    scales: tl.tensor | None,
    rows: tl.tensor,
    columns: tl.tensor,
    inner: tl.tensor,
    adds: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INNER: tl.constexpr,
    IS_RAGGED: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    terms = tl.arange(0, INNER)
    left = operand + row.to(tl.int64) * inner + terms[None, :]
    right = matrix + column.to(tl.int64) * inner + terms[:, None]

    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, inner, INNER):
        has_left, has_right = row < rows, column < columns
        if IS_RAGGED:
            has_left = has_left & (terms[None, :] < inner - done)
            has_right = has_right & (terms[:, None] < inner - done)
        inputs, weights = tl.load(left, has_left, 0.0), tl.load(right, has_right, 0.0)
        if scales is not None:
            weights = weights.to(tl.float32).to(inputs.dtype)  # Any int8 fits, unrounded.
        sums = add_product(sums, inputs, weights)
        left += INNER
        right += INNER

    if scales is not None:
        sums *= tl.load(scales + column, column < columns, other=0.0)
    places = out + row.to(tl.int64) * columns + column
    exists = (row < rows) & (column < columns)
    if adds:
        sums += tl.load(places, exists, other=0.0).to(tl.float32)
    tl.store(places, sums, exists)
