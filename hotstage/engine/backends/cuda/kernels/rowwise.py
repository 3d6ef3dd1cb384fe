"""The operations that take each row by itself. They compute in float32, and round once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotstage.engine.weights.reader import Matrix

GATE_COLUMNS = 1024


def embed(
    table: Matrix, first_id: int, token_ids: Tensor, sampled_ids: Tensor, dtype: torch.dtype
) -> Tensor:
    """The table has the tokens from `first_id` on. A token that it lacks gets zeros.

    A negative id, ~i, stands for the last step's sample i, which the host has not yet seen.
    """
    rows, (tokens, width) = len(token_ids), table.numbers.shape
    hidden = table.numbers.new_empty(rows, width, dtype=dtype)
    padded = triton.next_power_of_2(width)
    _embed[(rows,)](hidden, *table, token_ids, sampled_ids, first_id, tokens, width, padded)
    return hidden


@triton.jit(do_not_specialize=["first_id", "tokens"])
def _embed(
    hidden: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor | None,
    token_ids: tl.tensor,
    sampled_ids: tl.tensor,
    first_id: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    token_id = tl.load(token_ids + row)
    if token_id < 0:
        token_id = tl.load(sampled_ids + (-1 - token_id))
    columns = tl.arange(0, PADDED)
    entry = (token_id - first_id).to(tl.int64)
    is_own = (entry >= 0) & (entry < tokens)
    vector = tl.load(table + entry * WIDTH + columns, is_own & (columns < WIDTH), other=0.0)
    if scales is not None:
        vector = vector.to(tl.float32) * tl.load(scales + entry, is_own, other=0.0)
    tl.store(hidden + row * WIDTH + columns, vector, columns < WIDTH)


def norm(hidden: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    rows, width = hidden.shape
    normed = torch.empty_like(hidden)
    padded = triton.next_power_of_2(width)
    _norm[(rows,)](normed, hidden, scale, epsilon, width, padded, num_warps=8)
    return normed


@triton.jit
def _norm(
    normed: tl.tensor,
    hidden: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    places = tl.program_id(0) * WIDTH + columns
    values = tl.load(hidden + places, columns < WIDTH, other=0.0).to(tl.float32)
    scales = tl.load(scale + columns, columns < WIDTH).to(tl.float32)
    mean_square = tl.sum(values * values) / WIDTH
    tl.store(normed + places, values * tl.rsqrt(mean_square + epsilon) * scales, columns < WIDTH)


def gate(product: Tensor) -> Tensor:
    """silu(left half) * right half"""
    rows, width = len(product), product.shape[1] // 2
    gated = product.new_empty(rows, width)
    _gate[rows, triton.cdiv(width, GATE_COLUMNS)](gated, product, width, GATE_COLUMNS)
    return gated


@triton.jit
def _gate(gated: tl.tensor, product: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    left = product + row * 2 * WIDTH + columns
    gates = tl.load(left, columns < WIDTH, other=0.0).to(tl.float32)
    values = tl.load(left + WIDTH, columns < WIDTH, other=0.0).to(tl.float32)
    tl.store(gated + row * WIDTH + columns, gates * tl.sigmoid(gates) * values, columns < WIDTH)
