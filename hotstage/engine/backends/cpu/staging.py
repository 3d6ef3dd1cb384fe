"""Products of many rows, whose right operand is first copied into a panel of this thread's own.

The copy widens each number once, where a tile alone would do so again for every six rows, on the
units that also multiply. The terms and their order are the same, and so are the bits.
"""

from typing import NamedTuple

from hotstage.engine.backends.cpu.simd import copy_terms, prefetch, store
from hotstage.engine.backends.cpu.target import LANES, PANEL, STRIPS, TILE_ROWS, inline, kernel
from hotstage.engine.backends.cpu.tile import Strips, Tile, add_two_terms, for_any_height, load_tile
from hotstage.engine.backends.cpu.workspace import Numbers

PAIR = 2 * LANES  # Numbers in two terms of a strip. In bf16 they fill a cache line.
STRIPS_IN_PANEL = (0, PAIR, 2 * PAIR, 3 * PAIR)


class Rows(NamedTuple):
    numbers: Numbers
    at: int
    stride: int


class Fetch(NamedTuple):
    """What to prefetch meanwhile: from `at`, and `pace` further on for every two terms."""

    numbers: Numbers
    at: int
    pace: int


@inline
def stage(source: Numbers, strips: Strips, at: int, panel: Numbers, term: int) -> None:
    """Copy two terms of each strip."""
    for strip in range(STRIPS):
        copy_terms(source, strips[strip] + at, panel, term * PANEL + strip * PAIR)


@inline
def count_tiles(rows: int) -> int:
    return -(-rows // TILE_ROWS)


@inline
def tile_rows(rows: int, tile: int) -> range:
    """Of even heights: a tile of one or two rows cannot keep the multipliers busy."""
    tiles = count_tiles(rows)
    return range(rows * tile // tiles, rows * (tile + 1) // tiles)


@inline
def _add(
    tile: Tile,
    first: int,
    left: Rows,
    panel: Numbers,
    terms: int,
    sums: Rows,
    resumes: bool,
    fetch: Fetch,
) -> None:
    left_at, sums_at = left.at + first * left.stride, sums.at + first * sums.stride
    if resumes:
        tile = load_tile(tile, sums.numbers, sums_at, sums.stride)
    ahead = fetch.at
    for term in range(0, terms, 2):
        tile = add_two_terms(
            tile, left.numbers, left_at + term, left.stride, panel, STRIPS_IN_PANEL, term * PANEL
        )
        prefetch(fetch.numbers, ahead)
        ahead += fetch.pace
    for row in range(len(tile)):
        store(sums.numbers, sums_at + row * sums.stride, tile[row])


_add_tile = for_any_height(_add)


@kernel
def multiply_staged(
    rows: range, left: Rows, panel: Numbers, terms: int, sums: Rows, resumes: bool, fetch: Fetch
) -> None:
    """One tile of left @ panel. If it resumes, that is added to the sums."""
    _add_tile(len(rows), rows.start, left, panel, terms, sums, resumes, fetch)
