"""Matmuls by weights that are packed in panels of PANEL columns."""

import math

from hotstage.engine.backends.cpu import amx
from hotstage.engine.backends.cpu.simd import (
    Vector,
    exp,
    halves,
    item_bytes,
    load_panel,
    prefetch,
    store,
)
from hotstage.engine.backends.cpu.staging import (
    STRIPS_IN_PANEL,
    Fetch,
    Strided,
    count_tiles,
    multiply_staged,
    stage,
    tile_rows,
)
from hotstage.engine.backends.cpu.target import HAS_AMX, PANEL, STRIPS, TILE_ROWS, inline, kernel
from hotstage.engine.backends.cpu.tile import Tile, add_two_terms, for_any_height, row_of_zeros
from hotstage.engine.backends.cpu.workspace import NONE, Instruction, Opcode, Scratch, Workspace

PASS_ROWS = amx.HEIGHT if HAS_AMX else TILE_ROWS  # The rows that one pass over a panel serves.
# So many rows meet each panel in turn. They stay in the cache while the weights stream past.
ROW_BLOCK = 16 * amx.HEIGHT if HAS_AMX else 24 * TILE_ROWS
LINE_BYTES = 64
LEAD = 4096  # Prefetch this many weights ahead. Using them takes longer than memory's latency.
STAGED_FROM_ROWS = 8 * TILE_ROWS  # Fewer would not repay the copy.
STAGED_TERMS = 768  # Terms staged at a time, so that they take little of the second-level cache.
GELU_FACTOR = 2 * math.sqrt(2 / math.pi)  # (1 + tanh x) / 2 is sigmoid(2 x).


@inline
def fetch_from(op: Instruction, panel: int, turn: int, turns: int) -> int:
    """Where one of the passes over a panel starts to prefetch.

    The passes divide the fetching, so that memory is never idle. It runs no further ahead than the
    first pass needs, since the next panel may be another core's.
    """
    size = op.k * PANEL
    return int(op.at + panel * size + size * (turns - 1 + turn) // turns + LEAD)


@inline
def finish(sums: Vector, work: Workspace, op: Instruction, row: int, column: int) -> None:
    """Scales one row's sums for a panel, adds the biases, and stores the result by the opcode."""
    at = row * op.stride + column
    if op.scales_at != NONE:
        sums = sums * load_panel(work.vectors, op.scales_at + column)
    if op.vector_at != NONE:
        sums = sums + load_panel(work.vectors, op.vector_at + column)
    if op.opcode == Opcode.MATMUL_ADD:
        store(work.hidden, at, load_panel(work.hidden, at) + sums)
    elif op.opcode == Opcode.MATMUL:
        store(work.output, at, sums)
    else:  # Both activations are gates * sigmoid(x).
        gates, ups = halves(sums)
        x = gates
        if op.opcode == Opcode.MATMUL_GEGLU:
            x = (gates + gates * gates * gates * 0.044715) * GELU_FACTOR
        target = row * work.sizes.input_stride + work.sizes.row_parallel_at + column // 2
        store(work.input, target, gates / (exp(x * -1.0) + 1.0) * ups)


@kernel
def finish_rows(
    work: Workspace, op: Instruction, rows: range, panel: int, scratch: Scratch
) -> None:
    for row in rows:
        finish(load_panel(scratch.sums, (row - rows.start) * PANEL), work, op, row, panel * PANEL)


@inline
def _add_terms(sums: Tile, work: Workspace, input_at: int, at: int, ahead: int) -> Tile:
    """Adds the two terms whose weights are `at`, and prefetches as many weights from `ahead`."""
    stride = work.sizes.input_stride
    sums = add_two_terms(sums, work.input, input_at, stride, work.matrices, STRIPS_IN_PANEL, at)
    for line in range(0, 2 * PANEL, LINE_BYTES // item_bytes(work.matrices)):
        prefetch(work.matrices, ahead + line)
    return sums


@inline
def _multiply(
    sums: Tile, work: Workspace, op: Instruction, row: int, column: int, ahead: int, advance: int
) -> None:
    """Computes one tile. It prefetches weights from `ahead`, `advance` further on each turn."""
    input_at = row * work.sizes.input_stride + op.input_at
    panel_at = op.at + column * op.k
    for k in range(0, op.k, 2):
        sums = _add_terms(sums, work, input_at + k, panel_at + k * PANEL, ahead)
        ahead += advance

    for offset in range(len(sums)):
        finish(sums[offset], work, op, row + offset, column)


_multiply_tile = for_any_height(_multiply)


@inline
def _multiply_two_panels(
    work: Workspace, op: Instruction, row: int, panel: int, other: int
) -> None:
    """Multiplies one row by two narrow panels. With one, each add would wait for the last."""
    input_at = row * work.sizes.input_stride + op.input_at
    at, other_at = op.at + panel * op.k * PANEL, op.at + other * op.k * PANEL
    sums, other_sums = row_of_zeros(), row_of_zeros()
    for k in range(0, op.k, 2):
        sums = _add_terms(sums, work, input_at + k, at, at + LEAD)
        other_sums = _add_terms(other_sums, work, input_at + k, other_at, other_at + LEAD)
        at += 2 * PANEL
        other_at += 2 * PANEL
    finish(sums[0], work, op, row, panel * PANEL)
    finish(other_sums[0], work, op, row, other * PANEL)


@kernel
def matmul(work: Workspace, op: Instruction, rows: range, panels: range, scratch: Scratch) -> None:
    if STRIPS == 1 and len(rows) == 1:
        pairs = len(panels) // 2
        for panel in range(panels.start, panels.start + pairs):
            _multiply_two_panels(work, op, rows.start, panel, panel + pairs)
        panels = range(panels.start + 2 * pairs, panels.stop)

    must_upcast = item_bytes(work.matrices) < item_bytes(work.input)
    for first_row in range(rows.start, rows.stop, ROW_BLOCK):
        block = range(first_row, min(first_row + ROW_BLOCK, rows.stop))
        for panel in panels:
            if must_upcast and len(block) >= STAGED_FROM_ROWS:
                _multiply_staged(work, op, block, panel, scratch)
            else:
                _multiply_in_place(work, op, block, panel)


@inline
def _prefetch_advance(tiles: int) -> int:
    """The weights that each tile prefetches for two terms, so that together they fetch them all."""
    return -(-2 * PANEL // tiles)


@inline
def _multiply_in_place(work: Workspace, op: Instruction, rows: range, panel: int) -> None:
    tiles = count_tiles(len(rows))
    advance = _prefetch_advance(tiles)
    for tile in range(tiles):
        some, ahead = tile_rows(len(rows), tile), fetch_from(op, panel, tile, tiles)
        _multiply_tile(len(some), work, op, rows.start + some.start, panel * PANEL, ahead, advance)


@inline
def _multiply_staged(
    work: Workspace, op: Instruction, rows: range, panel: int, scratch: Scratch
) -> None:
    stride, tiles = work.sizes.input_stride, count_tiles(len(rows))
    sums, advance = Strided(scratch.sums, 0, PANEL), _prefetch_advance(tiles)
    for first in range(0, op.k, STAGED_TERMS):
        terms, at = min(STAGED_TERMS, op.k - first), op.at + (panel * op.k + first) * PANEL
        for term in range(0, terms, 2):
            stage(work.matrices, STRIPS_IN_PANEL, at + term * PANEL, scratch.staged, term)
        left = Strided(work.input, rows.start * stride + op.input_at + first, stride)
        for tile in range(tiles):
            fetch = Fetch(work.matrices, at + terms * PANEL + tile * advance * terms // 2, advance)
            some = tile_rows(len(rows), tile)
            multiply_staged(some, left, scratch.staged, terms, sums, first > 0, fetch)
    finish_rows(work, op, rows, panel, scratch)
