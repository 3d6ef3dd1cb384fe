"""Everything that the compiled call reads and writes. All arrays are flat.

Rows are padded to whole vectors, and weights are padded with zeros, so kernels have no tails.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotstage.engine.batch import Indices

Floats = NDArray[np.float32]
Elements = NDArray[Any]  # float32, or bf16 held as uint16. Matrices may also be int8.
Instruction = Any  # One record of INSTRUCTION.
NONE = -1


class Opcode(IntEnum):
    EMBED = 0
    NORMALIZE = 1
    ADD_NORMALIZED = 2
    STORE_KV = 3
    ATTEND = 4
    KEEP_SAMPLED = 5
    # The rest are matmuls. They differ in what they do with their sums, while those are at hand.
    MATMUL = 6  # It writes them to `output`.
    MATMUL_ADD = 7  # It adds them to `hidden`.
    MATMUL_SWIGLU = 8  # It gates one half of them by the other, and writes that to `input`.
    MATMUL_GEGLU = 9


INSTRUCTION = np.dtype(
    [
        ("opcode", np.int64),
        ("sampled_only", np.int64),  # Whether the buffers hold only the sampled rows.
        ("may_skip_rows", np.int64),  # Whether only the sampled rows' results are needed.
        ("at", np.int64),  # Where its matrix starts, or its layer of the pool.
        ("input_at", np.int64),  # Where a matmul's input starts in a row.
        ("k", np.int64),  # A matrix's inputs, padded to an even number.
        ("n", np.int64),  # A matrix's outputs, padded to whole panels.
        ("stride", np.int64),  # From row to row of the matmul result that it writes or reads.
        ("scales_at", np.int64),  # Where an int8 matrix's scales are among the vectors, or NONE.
        ("vector_at", np.int64),  # Where its biases or its norms' weights are, or NONE.
        ("rope_at", np.int64),  # Where its rope table starts, or NONE.
        ("kv_group", np.int64),  # The cache group whose block tables it uses.
        ("window", np.int64),
        ("scale", np.float64),  # Of the embeddings, or of the queries.
        ("epsilon", np.float64),
    ]
)


class Sizes(NamedTuple):
    """The sizes that all of a model's instructions have in common."""

    hidden: int
    kv_heads: int
    queries_per_kv: int
    head_dim: int
    head_elements: int  # Of one KV head in one block: a strip of keys, then the strips of values.
    hidden_stride: int
    input_stride: int
    row_parallel_at: int  # A row of `input` has a norm's result, and here a row-parallel input.
    multiplies_on_amx: bool
    attends_on_amx: bool


class Workspace(NamedTuple):
    """What the threads of one step share: the weights, the pool, the buffers and the batch."""

    sizes: Sizes
    matrices: Elements
    vectors: Floats
    ropes: Floats
    pool: Elements  # [pool layers, blocks, kv_heads, head_elements]

    hidden: Floats
    input: Elements  # bf16 if the processor has dot instructions for it.
    output: Floats
    queries: Elements  # [kv_heads, rows, queries_per_kv, head_dim], in the format of `input`

    token_ids: Indices
    positions: Indices
    table_starts: Indices
    tables: Indices  # [groups, table_entries]
    table_entries: int
    sampled_rows: Indices
    query_tiles: Indices  # Where each tile starts among a KV head's queries, then their number.


class Scratch(NamedTuple):
    """One thread's own buffers. Those of attention have a row for each query of a tile."""

    scores: Floats
    weights: Elements  # In the format of `input`. If that is float32, they overwrite the scores.
    totals: Floats
    mixed: Floats
    score_stride: int
    mixed_stride: int

    staged: Elements  # A panel of weights, keys or values, in the format of `input`.
    sums: Floats  # Of the matmul by that panel, until they are finished.


def padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def aligned_zeros(count: int, dtype: Any) -> Elements:
    """An array that starts on a cache line, so that no vector straddles two."""
    size = count * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    skipped = -memory.ctypes.data % 64
    aligned: Elements = memory[skipped : skipped + size].view(dtype)
    return aligned
