"""Everything that the compiled call reads and writes. All arrays are flat.

Rows are padded to whole vectors, and weights are padded with zeros, so kernels have no tails.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotstage.engine.batch import Indices

Floats = NDArray[np.float32]
Numbers = NDArray[Any]  # float32, or bf16 held as uint16. Matrices may also be int8.
Instruction = Any  # One record of INSTRUCTION.
NONE = -1


class Kind(IntEnum):
    """One for each operation of the model."""

    EMBED = 0
    NORM = 1
    PROJECT = 2
    STORE_KV = 3
    ATTEND = 4
    GATE = 5  # It has nothing left to do.
    PROJECT_BACK = 6
    KEEP_SAMPLED = 7
    PROJECT_GATED = 8  # The product before a GATE, whose work it does while the sums are at hand.


INSTRUCTION = np.dtype(
    [
        ("kind", np.int64),
        ("sampled_only", np.int64),  # Whether it comes after KEEP_SAMPLED.
        ("is_past_kv", np.int64),  # Whether it lies between the last STORE_KV and KEEP_SAMPLED.
        ("at", np.int64),  # Where its matrix starts, or its layer of the pool.
        ("operand_at", np.int64),  # Where its operand starts in a row.
        ("inner", np.int64),  # Of a matrix: its rows, padded to even.
        ("columns", np.int64),  # Of a matrix: padded to panels.
        ("stride", np.int64),  # From row to row of the product that it writes or reads.
        ("scales_at", np.int64),  # Of an int8 matrix's columns, among the vectors; or NONE.
        ("vector_at", np.int64),  # Its biases or its norms' scales; or NONE.
    ]
)


class Sizes(NamedTuple):
    hidden: int
    kv_heads: int
    group: int  # Query heads for each KV head.
    head_dim: int
    head_numbers: int  # Of one KV head in one block: a strip of keys, then the strips of values.
    window: int
    hidden_stride: int
    operand_stride: int
    back_at: int  # A row of operands has the norm's first, and here that of PROJECT_BACK.
    norm_epsilon: float
    projects_on_amx: bool
    attends_on_amx: bool


class Workspace(NamedTuple):
    sizes: Sizes
    matrices: Numbers
    vectors: Floats
    rope: Floats
    pool: Numbers  # [layers, blocks, kv_heads, head_numbers]

    hidden: Floats
    operand: Numbers  # bf16 if the processor has dot instructions for it.
    product: Floats
    queries: Numbers  # [kv_heads, rows, group, head_dim], in the format of `operand`

    token_ids: Indices
    positions: Indices
    table_starts: Indices
    tables: Indices
    sampled_rows: Indices
    query_tiles: Indices  # Where each tile starts among a KV head's queries, then their number.


class Scratch(NamedTuple):
    """One thread's own. Those of attention have a row for each query of a tile."""

    scores: Floats
    weights: Numbers  # In the format of `operand`. If that is float32, they overwrite the scores.
    totals: Floats
    mixed: Floats
    score_stride: int
    mixed_stride: int

    staged: Numbers  # A panel of weights, keys or values, in the format of `operand`.
    sums: Floats  # Of that panel's product, until they are finished.


def padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def aligned_zeros(count: int, dtype: Any) -> Numbers:
    """An array that starts on a cache line, so that no vector straddles two."""
    size = count * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    skipped = -memory.ctypes.data % 64
    aligned: Numbers = memory[skipped : skipped + size].view(dtype)
    return aligned
