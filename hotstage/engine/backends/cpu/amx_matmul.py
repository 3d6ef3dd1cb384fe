"""Matmuls on AMX, over the same packed panels."""

from typing import NamedTuple

from hotstage.engine.backends.cpu import amx
from hotstage.engine.backends.cpu.matmul import LEAD, ROW_BLOCK, fetch_from, finish_rows
from hotstage.engine.backends.cpu.simd import copy_terms, item_bytes, prefetch
from hotstage.engine.backends.cpu.staging import PAIR, STRIPS_IN_PANEL
from hotstage.engine.backends.cpu.target import LANES, PANEL, inline, kernel
from hotstage.engine.backends.cpu.workspace import Elements, Instruction, Scratch, Workspace

PAIRS_APART = 2 * PANEL


class WeightPanel(NamedTuple):
    number: int
    weights: Elements  # In bf16.
    at: int
    advance: int  # How many weights to prefetch for each DEPTH terms.


@kernel
def matmul_on_amx(
    work: Workspace, op: Instruction, rows: range, panels: range, scratch: Scratch
) -> None:
    """Multiplies the rows by the panels. Sums that AMX makes beyond the last row are not read."""
    amx.configure(min(len(rows), amx.HEIGHT), amx.DEPTH)
    size = op.k * PANEL
    for first_row in range(rows.start, rows.stop, ROW_BLOCK):
        block = range(first_row, min(first_row + ROW_BLOCK, rows.stop))
        advance = -(-amx.DEPTH * PANEL // _count_passes(block))
        for number in panels:
            at = op.at + number * size
            if item_bytes(work.matrices) == 2:
                _multiply(work, op, block, WeightPanel(number, work.matrices, at, advance), scratch)
            elif len(block) > amx.HEIGHT:
                _upcast(work.matrices, at, size, scratch.staged, 0)
                _multiply(work, op, block, WeightPanel(number, scratch.staged, 0, 0), scratch)
            else:
                _multiply_while_upcasting(work, op, first_row, at, scratch)
                finish_rows(work, op, block, number, scratch)


@inline
def _count_passes(rows: range) -> int:
    return -(-len(rows) // amx.HEIGHT)


@inline
def _upcast(int8: Elements, start: int, size: int, target: Elements, target_at: int) -> None:
    for at in range(0, size, 2 * PAIR):
        prefetch(int8, start + at + LEAD)
        copy_terms(int8, start + at, target, target_at + at)
        copy_terms(int8, start + at + PAIR, target, target_at + at + PAIR)


@inline
def _multiply_while_upcasting(
    work: Workspace, op: Instruction, row: int, start: int, scratch: Scratch
) -> None:
    """Upcasts int8 weights as it goes, into two small buffers that take turns in the L1 cache."""
    left, right, stride = work.input, scratch.staged, work.sizes.input_stride
    left_at, size = row * stride + op.input_at, amx.DEPTH * PANEL
    ready, spare = 0, size
    amx.clear_sums()
    _upcast(work.matrices, start, size, right, ready)
    for k in range(0, op.k, amx.DEPTH):
        if k + amx.DEPTH < op.k:
            _upcast(work.matrices, start + k * PANEL + size, size, right, spare)
        amx.add_wide(left, left_at + k, stride, right, STRIPS_IN_PANEL, ready, PAIRS_APART)
        ready, spare = spare, ready
    amx.store_wide(scratch.sums, 0, PANEL)


@inline
def _multiply(
    work: Workspace, op: Instruction, rows: range, panel: WeightPanel, scratch: Scratch
) -> None:
    for row in range(rows.start, rows.stop, 2 * amx.HEIGHT):
        height = min(rows.stop - row, 2 * amx.HEIGHT)
        ahead = fetch_from(op, panel.number, (row - rows.start) // amx.HEIGHT, _count_passes(rows))
        if height <= amx.HEIGHT:
            _multiply_wide(work, op, row, panel, ahead, scratch)
        else:
            _multiply_squares(work, op, row, panel, ahead, scratch)
        finish_rows(work, op, range(row, row + height), panel.number, scratch)


@inline
def _multiply_wide(
    work: Workspace, op: Instruction, row: int, panel: WeightPanel, ahead: int, scratch: Scratch
) -> None:
    left, right, stride = work.input, panel.weights, work.sizes.input_stride
    left_at = row * stride + op.input_at
    amx.clear_sums()
    for k in range(0, op.k, amx.DEPTH):
        ahead = _fetch(panel, ahead)
        at = panel.at + k * PANEL
        amx.add_wide(left, left_at + k, stride, right, STRIPS_IN_PANEL, at, PAIRS_APART)
    amx.store_wide(scratch.sums, 0, PANEL)


@inline
def _multiply_squares(
    work: Workspace, op: Instruction, row: int, panel: WeightPanel, ahead: int, scratch: Scratch
) -> None:
    left, right, stride = work.input, panel.weights, work.sizes.input_stride
    left_at = row * stride + op.input_at
    for column in range(0, PANEL, 2 * LANES):
        amx.clear_sums()
        for k in range(0, op.k, amx.DEPTH):
            ahead = _fetch(panel, ahead)
            at = panel.at + k * PANEL + 2 * column
            amx.add_square(left, left_at + k, stride, right, STRIPS_IN_PANEL, at, PAIRS_APART)
        amx.store_square(scratch.sums, column, PANEL)


@inline
def _fetch(panel: WeightPanel, start: int) -> int:
    for line in range(0, panel.advance, PAIR):
        prefetch(panel.weights, start + line)
    return start + panel.advance
