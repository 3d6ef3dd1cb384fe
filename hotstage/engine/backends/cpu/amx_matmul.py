"""Matrix products on the matrix unit, over the same packed panels."""

from typing import NamedTuple

from hotstage.engine.backends.cpu import amx
from hotstage.engine.backends.cpu.matmul import LEAD, ROW_BLOCK, fetch_from, finish_rows
from hotstage.engine.backends.cpu.simd import copy_terms, item_bytes, prefetch
from hotstage.engine.backends.cpu.staging import PAIR, STRIPS_IN_PANEL
from hotstage.engine.backends.cpu.target import LANES, PANEL, inline, kernel
from hotstage.engine.backends.cpu.workspace import Instruction, Numbers, Scratch, Workspace

PAIRS_APART = 2 * PANEL


class Panel(NamedTuple):
    number: int
    weights: Numbers  # In bf16.
    at: int
    pace: int  # How many weights to prefetch for each DEPTH terms.


@kernel
def project_on_amx(
    work: Workspace, op: Instruction, rows: range, panels: range, scratch: Scratch
) -> None:
    """The registers may overhang the last row. Those sums are never read."""
    amx.configure(min(len(rows), amx.HEIGHT), amx.DEPTH)
    size = op.inner * PANEL
    for first_row in range(rows.start, rows.stop, ROW_BLOCK):
        block = range(first_row, min(first_row + ROW_BLOCK, rows.stop))
        pace = -(-amx.DEPTH * PANEL // _count_passes(block))
        for number in panels:
            at = op.at + number * size
            if item_bytes(work.matrices) == 2:
                _multiply(work, op, block, Panel(number, work.matrices, at, pace), scratch)
            elif len(block) > amx.HEIGHT:
                _widen(work.matrices, at, size, scratch.staged, 0)
                _multiply(work, op, block, Panel(number, scratch.staged, 0, 0), scratch)
            else:
                _multiply_while_widening(work, op, first_row, at, scratch)
                finish_rows(work, op, block, number, scratch)


@inline
def _count_passes(rows: range) -> int:
    return -(-len(rows) // amx.HEIGHT)


@inline
def _widen(int8: Numbers, start: int, size: int, target: Numbers, target_at: int) -> None:
    for at in range(0, size, 2 * PAIR):
        prefetch(int8, start + at + LEAD)
        copy_terms(int8, start + at, target, target_at + at)
        copy_terms(int8, start + at + PAIR, target, target_at + at + PAIR)


@inline
def _multiply_while_widening(
    work: Workspace, op: Instruction, row: int, start: int, scratch: Scratch
) -> None:
    """One pass needs no whole panel. Two small buffers take turns, in the first-level cache."""
    left, right, stride = work.operand, scratch.staged, work.sizes.operand_stride
    left_at, size = row * stride + op.operand_at, amx.DEPTH * PANEL
    ready, spare = 0, size
    amx.clear_sums()
    _widen(work.matrices, start, size, right, ready)
    for k in range(0, op.inner, amx.DEPTH):
        if k + amx.DEPTH < op.inner:
            _widen(work.matrices, start + k * PANEL + size, size, right, spare)
        amx.add_wide(left, left_at + k, stride, right, STRIPS_IN_PANEL, ready, PAIRS_APART)
        ready, spare = spare, ready
    amx.store_wide(scratch.sums, 0, PANEL)


@inline
def _multiply(
    work: Workspace, op: Instruction, rows: range, panel: Panel, scratch: Scratch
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
    work: Workspace, op: Instruction, row: int, panel: Panel, ahead: int, scratch: Scratch
) -> None:
    left, right, stride = work.operand, panel.weights, work.sizes.operand_stride
    left_at = row * stride + op.operand_at
    amx.clear_sums()
    for k in range(0, op.inner, amx.DEPTH):
        ahead = _fetch(panel, ahead)
        at = panel.at + k * PANEL
        amx.add_wide(left, left_at + k, stride, right, STRIPS_IN_PANEL, at, PAIRS_APART)
    amx.store_wide(scratch.sums, 0, PANEL)


@inline
def _multiply_squares(
    work: Workspace, op: Instruction, row: int, panel: Panel, ahead: int, scratch: Scratch
) -> None:
    left, right, stride = work.operand, panel.weights, work.sizes.operand_stride
    left_at = row * stride + op.operand_at
    for column in range(0, PANEL, 2 * LANES):
        amx.clear_sums()
        for k in range(0, op.inner, amx.DEPTH):
            ahead = _fetch(panel, ahead)
            at = panel.at + k * PANEL + 2 * column
            amx.add_square(left, left_at + k, stride, right, STRIPS_IN_PANEL, at, PAIRS_APART)
        amx.store_square(scratch.sums, column, PANEL)


@inline
def _fetch(panel: Panel, start: int) -> int:
    for line in range(0, panel.pace, PAIR):
        prefetch(panel.weights, start + line)
    return start + panel.pace
