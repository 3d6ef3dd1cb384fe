"""Matrix products on the matrix unit, over the same packed panels."""

from hotstage.engine.cpu import amx
from hotstage.engine.cpu.matmul import ROW_BLOCK, STRIPS_IN_PANEL, finish
from hotstage.engine.cpu.simd import load_panel, prefetch
from hotstage.engine.cpu.target import LANES, PANEL, inline, kernel
from hotstage.engine.cpu.workspace import Instruction, Scratch, Workspace

LINE = 32  # Numbers in a cache line.
PAIRS_APART = 2 * PANEL


@kernel
def project_on_amx(
    work: Workspace, op: Instruction, rows: range, panels: range, scratch: Scratch
) -> None:
    """The registers may overhang the last row. Those sums are never read."""
    amx.configure(min(len(rows), amx.HEIGHT), amx.DEPTH)
    panel_size = op.inner * PANEL
    for first_row in range(rows.start, rows.stop, ROW_BLOCK):
        end_row = min(first_row + ROW_BLOCK, rows.stop)
        tiles = -(-(end_row - first_row) // (2 * amx.HEIGHT))
        for panel in panels:
            panel_at = op.at + panel * panel_size
            for tile in range(tiles):
                row = first_row + tile * 2 * amx.HEIGHT
                height = min(end_row - row, 2 * amx.HEIGHT)
                # The tiles share out the fetching of the next panel, so memory is never idle.
                ahead = panel_at + panel_size + panel_size * tile // tiles
                pace = -(-amx.DEPTH * PANEL // tiles)
                if height <= amx.HEIGHT:
                    _multiply_wide(work, op, row, panel_at, ahead, pace, scratch)
                else:
                    _multiply_squares(work, op, row, panel_at, ahead, pace // 2, scratch)
                for offset in range(height):
                    sums = load_panel(scratch.sums, offset * PANEL)
                    finish(sums, work, op, row + offset, panel * PANEL)


@inline
def _multiply_wide(
    work: Workspace, op: Instruction, row: int, at: int, ahead: int, pace: int, scratch: Scratch
) -> None:
    left, right, stride = work.operand, work.matrices, work.sizes.operand_stride
    amx.clear_sums()
    for k in range(0, op.inner, amx.DEPTH):
        ahead = _fetch(work, ahead, pace)
        terms_at = at + k * PANEL
        amx.add_wide(left, row * stride + k, stride, right, STRIPS_IN_PANEL, terms_at, PAIRS_APART)
    amx.store_wide(scratch.sums, 0, PANEL)


@inline
def _multiply_squares(
    work: Workspace, op: Instruction, row: int, at: int, ahead: int, pace: int, scratch: Scratch
) -> None:
    left, right, stride = work.operand, work.matrices, work.sizes.operand_stride
    for column in range(0, PANEL, 2 * LANES):
        amx.clear_sums()
        for k in range(0, op.inner, amx.DEPTH):
            ahead = _fetch(work, ahead, pace)
            terms_at = at + k * PANEL + 2 * column
            amx.add_square(
                left, row * stride + k, stride, right, STRIPS_IN_PANEL, terms_at, PAIRS_APART
            )
        amx.store_square(scratch.sums, column, PANEL)


@inline
def _fetch(work: Workspace, start: int, count: int) -> int:
    for line in range(0, count, LINE):
        prefetch(work.matrices, start + line)
    return start + count
