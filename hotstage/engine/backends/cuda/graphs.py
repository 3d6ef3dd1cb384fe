"""CUDA graphs. Launching a small step's kernels one by one would take longer than running them."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

# A step is padded to the next of these. Up to 64 rows the padding is all but free.
GRAPH_ROWS = (1, 4, 16, 32, 48, *range(64, 513, 32))


class Graphs:
    """A captured graph of the layers for each of GRAPH_ROWS."""

    def __init__(self) -> None:
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def capture(self, rows: int, compute: Callable[[], Tensor]) -> None:
        compute()  # Nothing may be compiled or connected during a capture.
        graph = torch.cuda.CUDAGraph()
        # Only one runs at a time, so they share their memory.
        pool = next((other.pool() for other, _ in self._graphs.values()), None)
        # NCCL's watchdog thread goes on using CUDA meanwhile.
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            result = compute()
        self._graphs[rows] = graph, result

    def __contains__(self, rows: int) -> bool:
        return rows in self._graphs

    def replay(self, rows: int) -> Tensor:
        """Launches a graph. Its result is valid only until the next replay."""
        graph, result = self._graphs[rows]
        graph.replay()
        return result


def padded_rows(rows: int) -> int:
    return GRAPH_ROWS[bisect_left(GRAPH_ROWS, rows)] if rows <= GRAPH_ROWS[-1] else rows
