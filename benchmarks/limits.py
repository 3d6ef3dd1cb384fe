"""The most that this machine's cores can read, and multiply, in a second."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from hotstage.engine.backends.cpu import amx
from hotstage.engine.backends.cpu.simd import load, prefetch, splat, store
from hotstage.engine.backends.cpu.staging import STRIPS_IN_PANEL
from hotstage.engine.backends.cpu.target import (
    HAS_AMX,
    HAS_BF16_DOT,
    LANES,
    PANEL,
    TILE_ROWS,
    entry_point,
    inline,
)
from hotstage.engine.backends.cpu.tile import Tile, add_two_terms, for_any_height
from hotstage.engine.backends.cpu.workspace import Elements, Floats, aligned_zeros

MEMORY_BYTES = 512 << 20  # Far more than any cache.
STREAMS = (1, 2, 4, 8)  # Processors differ in how many it takes to fill the bus.
PREFETCH_FLOATS = 1024
INNER = 64  # Both operands stay in the first-level cache.
REPEATS = 200_000


@entry_point
def _read(memory: Floats, streams: int, result: Floats) -> None:
    length = len(memory) // streams
    total = splat(0.0)
    for index in range(0, length - LANES, LANES):
        for stream in range(streams):
            prefetch(memory, stream * length + index + PREFETCH_FLOATS)
            total = total + load(memory, stream * length + index)
    store(result, 0, total)


@inline
def _multiply(sums: Tile, left: Elements, panel: Elements, result: Floats) -> None:
    for _ in range(REPEATS):
        for k in range(0, len(panel) // PANEL, 2):
            sums = add_two_terms(sums, left, k, INNER, panel, STRIPS_IN_PANEL, k * PANEL)
    for row in range(len(sums)):
        store(result, row * PANEL, sums[row])


_multiply_tile = for_any_height(_multiply)


@inline
def _multiply_on_amx(left: Elements, panel: Elements) -> None:
    amx.configure(amx.HEIGHT, amx.DEPTH)
    for _ in range(REPEATS):
        for k in range(0, INNER, amx.DEPTH):
            amx.add_square(left, k, INNER, panel, STRIPS_IN_PANEL, k * LANES * 2, 4 * LANES)


@entry_point
def _compute(left: Elements, panel: Elements, result: Floats) -> None:
    if HAS_AMX:
        _multiply_on_amx(left, panel)
    else:
        _multiply_tile(TILE_ROWS, left, panel, result)


class Limits:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads)
        self._memory = aligned_zeros(MEMORY_BYTES // 4, np.float32)
        self._memory[:] = 1.0
        self._result = aligned_zeros(TILE_ROWS * PANEL, np.float32)
        self._panel = aligned_zeros(INNER * PANEL, np.uint16 if HAS_BF16_DOT else np.float32)
        self._panel[:] = np.random.default_rng(0).integers(0x3C00, 0x3F00, len(self._panel))

    def bytes_per_second(self) -> float:
        return MEMORY_BYTES / min(map(self._time_reading, STREAMS))

    def flops_per_second(self) -> float:
        seconds = self._time(lambda _: _compute(self._panel, self._panel, self._result))
        rows = amx.HEIGHT if HAS_AMX else TILE_ROWS
        return self._threads * REPEATS * 2 * rows * INNER * PANEL / seconds

    def _time_reading(self, streams: int) -> float:
        parts = np.array_split(self._memory, self._threads)
        return self._time(lambda thread: _read(parts[thread], streams, self._result))

    def _time(self, work: Callable[[int], None]) -> float:
        started_at = time.perf_counter()
        list(self._pool.map(work, range(self._threads)))
        return time.perf_counter() - started_at
