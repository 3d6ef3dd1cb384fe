"""Matrix products: exact ones, with tiles chosen on the GPU at hand, or cuBLAS's."""

import contextlib
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
import triton
from torch import Tensor

from hotstage.engine.backends.cuda.kernels.matmul import Tile, multiply
from hotstage.engine.weights.reader import Matrix

Timer = Callable[[Callable[[], None]], float]

# Fits any GPU, and defines the right bits.
STANDARD = Tile(rows=64, columns=64, inner=64, warps=4, stages=3)
TILES = (
    STANDARD,
    Tile(rows=16, columns=32, inner=256, warps=4, stages=5),
    Tile(rows=16, columns=64, inner=128, warps=4, stages=5),
    Tile(rows=32, columns=32, inner=256, warps=4, stages=5),
    Tile(rows=32, columns=64, inner=128, warps=4, stages=4),
    Tile(rows=64, columns=32, inner=128, warps=4, stages=7),
    Tile(rows=64, columns=64, inner=128, warps=4, stages=5),
    Tile(rows=64, columns=128, inner=64, warps=4, stages=4),
    Tile(rows=128, columns=128, inner=64, warps=8, stages=4),
    Tile(rows=128, columns=256, inner=64, warps=8, stages=4),
)
TUNED_ROWS = (16, 32, 64, 128, 256, 512, 2048)


class Products(Protocol):
    def tune(self, matrix: Matrix, out_dtype: torch.dtype, most_rows: int, timer: Timer) -> None:
        """Get ready for matrices of this one's shape."""

    def multiply(self, operand: Tensor, matrix: Matrix, out: Tensor, *, adds: bool) -> None:
        """out = operand @ matrix.T, or out += that."""


class ExactMatmul:
    """A tile's shape should change no bit. One is used only after that has been seen to hold."""

    def __init__(self, operand_dtype: torch.dtype) -> None:
        self._operand_dtype = operand_dtype
        self._tiles: dict[tuple[torch.Size, torch.dtype, int], Tile] = {}

    def tune(self, matrix: Matrix, out_dtype: torch.dtype, most_rows: int, timer: Timer) -> None:
        for index, rows in enumerate(TUNED_ROWS[: _size_class(most_rows) + 1]):
            key = (matrix.numbers.shape, out_dtype, index)
            if key not in self._tiles:
                size = min(rows, most_rows), matrix.numbers.shape[1]
                operand = matrix.numbers.new_empty(size, dtype=self._operand_dtype).normal_()
                self._tiles[key] = _fastest_tile(operand, matrix, out_dtype, timer)

    def multiply(self, operand: Tensor, matrix: Matrix, out: Tensor, *, adds: bool) -> None:
        key = (matrix.numbers.shape, out.dtype, _size_class(len(operand)))
        tile = self._tiles.get(key, STANDARD)
        multiply(operand, matrix, out, tile, adds=adds)


class CublasMatmul:
    def tune(self, matrix: Matrix, out_dtype: torch.dtype, most_rows: int, timer: Timer) -> None:
        """cuBLAS chooses for itself."""

    def multiply(self, operand: Tensor, matrix: Matrix, out: Tensor, *, adds: bool) -> None:
        assert matrix.scales is None
        if out.dtype == operand.dtype:
            out.addmm_(operand, matrix.numbers.T, beta=int(adds))
        else:
            out.copy_(operand @ matrix.numbers.T)


def device_seconds(work: Callable[[], None]) -> float:
    """With the GPU's cache emptied before each run, as it is when a model's turn comes round."""
    return float(triton.testing.do_bench(work, warmup=1, rep=5, return_mode="median")) / 1000


def _size_class(rows: int) -> int:
    return bisect_left(TUNED_ROWS[:-1], rows)


def _fastest_tile(operand: Tensor, matrix: Matrix, out_dtype: torch.dtype, timer: Timer) -> Tile:
    """Tiles are compared in float32 too, since rounding to bf16 hides most changes of order."""

    def results(tile: Tile) -> list[Tensor]:
        outs = [addend.to(dtype, copy=True) for dtype in dict.fromkeys([torch.float32, out_dtype])]
        for out in outs:
            multiply(operand, matrix, out, tile, adds=True)
        return outs

    rows, columns = len(operand), len(matrix.numbers)
    addend = operand.new_empty(rows, columns, dtype=out_dtype).normal_()
    expected, scratch = results(STANDARD), torch.empty_like(addend)
    seconds = {}
    for tile in TILES:
        if tile is STANDARD or min(rows // 4, 64) <= tile.rows <= max(rows, 64):
            with contextlib.suppress(triton.OutOfResources):
                if tile is STANDARD or all(map(torch.equal, results(tile), expected)):
                    work = partial(multiply, operand, matrix, scratch, tile, adds=False)
                    seconds[tile] = timer(work)
    return min(seconds, key=seconds.__getitem__)
