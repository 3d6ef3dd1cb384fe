"""Matrix products over weights that are packed in panels of PANEL columns."""

from hotstage.engine.cpu.simd import load_panel, prefetch, store
from hotstage.engine.cpu.target import PANEL, TILE_ROWS, inline, kernel
from hotstage.engine.cpu.tile import Tile, add_two_terms, for_any_height
from hotstage.engine.cpu.workspace import Instruction, Kind, Workspace

# So many rows meet each panel in turn. They stay in the cache while the weights stream past.
ROW_BLOCK = 16 * TILE_ROWS
BF16_PER_LINE = 32


@inline
def _multiply(
    sums: Tile, work: Workspace, op: Instruction, row: int, column: int, ahead: int, pace: int
) -> None:
    """One tile of the product. Meanwhile, prefetch weights from `ahead`, `pace` more each turn."""
    stride = work.sizes.operand_stride
    operand_at = row * stride
    panel_at = op.at + column * op.inner
    for k in range(0, op.inner, 2):
        sums = add_two_terms(
            sums, work.operand, operand_at + k, stride, work.weights, panel_at + k * PANEL
        )
        for line in range(0, 2 * PANEL, BF16_PER_LINE):
            prefetch(work.weights, ahead + line)
        ahead += pace

    for offset in range(len(sums)):
        at = (row + offset) * op.columns + column
        if op.kind == Kind.PROJECT_BACK:
            store(work.hidden, at, load_panel(work.hidden, at) + sums[offset])
        else:
            store(work.product, at, sums[offset])


_multiply_tile = for_any_height(_multiply, PANEL)


@kernel
def project(work: Workspace, op: Instruction, rows: int, first_panel: int, end_panel: int) -> None:
    panel_size = op.inner * PANEL
    for first_row in range(0, rows, ROW_BLOCK):
        height = min(ROW_BLOCK, rows - first_row)
        tiles = -(-height // TILE_ROWS)
        # The tiles share out the fetching of the next panel, so that memory is never idle.
        pace = -(-2 * PANEL // tiles)
        for panel in range(first_panel, end_panel):
            next_panel_at = op.at + (panel + 1) * panel_size
            for tile in range(tiles):
                # Even heights: a tile of one or two rows cannot keep the multipliers busy.
                start, end = height * tile // tiles, height * (tile + 1) // tiles
                ahead = next_panel_at + panel_size * tile // tiles
                _multiply_tile(end - start, work, op, first_row + start, panel * PANEL, ahead, pace)
