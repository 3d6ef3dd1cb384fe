"""The model in plain PyTorch, on any device: what the tuned back ends are tested against.

torch picks its order of summation by shape, so results depend slightly on the batch.
"""

from itertools import pairwise
from typing import assert_never

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from hotstage.engine import ops
from hotstage.engine.batch import Batch
from hotstage.engine.interface import EngineSettings
from hotstage.engine.pool import create_pool
from hotstage.engine.tensor_parallel.group import TPGroup
from hotstage.engine.weights.reader import WeightReader
from hotstage.kv_cache.spec import BLOCK_TOKENS, blocks_for
from hotstage.models.spec import Activation, Attention, ModelSpec, RMSNorm, Weight

SCORES_AT_ONCE = 1 << 26  # Of attention. All those of a long prompt would not fit beside the pool.


class ReferenceBackend:
    """Runs each operation as a few calls of torch."""

    exact = False
    _input: Tensor
    _output: Tensor

    def __init__(
        self, whole: ModelSpec, weights: WeightReader, settings: EngineSettings, tp: TPGroup
    ) -> None:
        torch.set_num_threads(settings.threads)
        model = settings.shard_of(whole)
        self.ops = ops.lower(model, settings.cache_spec(model).places)
        self.tp_size, self._tp = tp.size, tp
        self._vocabulary = whole.vocabulary
        self._device = torch.device(settings.device)
        self._weights = {weight: _read(weights, weight) for weight in model.weights()}
        self._ropes = {
            rope: torch.from_numpy(rope.table(settings.max_context)).to(self._device, weights.dtype)
            for rope in model.ropes()
        }
        self.kv, self._pool = create_pool(model, settings, weights.identity)
        self.fingerprint = f"{self.kv.layout.contents}, {self._device.type}"

    def begin(self, batch: Batch) -> None:
        self._batch = batch

    @torch.inference_mode()
    def run(self, indices: range) -> None:
        for index in indices:
            self._apply(self.ops[index])
        # The engine now reports these layers' KV as stored, and copies run on another stream.
        torch.get_device_module(self._device).synchronize()

    def logits(self) -> NDArray[np.float32]:
        return self._output.float().cpu().numpy()

    def _apply(self, op: ops.Op) -> None:
        match op:
            case ops.Embed(table, scale):
                token_ids = torch.from_numpy(self._batch.token_ids).to(self._device)
                first_id = self._tp.rank * table.shape[0]
                self._hidden = embed(self._weights[table], token_ids, first_id) * scale
                self._tp.all_reduce(self._hidden)
            case ops.Normalize(norm):
                self._input = self._normalized(self._hidden, norm)
            case ops.ColumnParallelLinear(matrices, biases):
                self._output = self._linear(*matrices)
                if biases:
                    self._output += torch.cat([self._weights[bias] for bias in biases])
            case ops.StoreKV():
                self._store_kv(op)
            case ops.Attend(attention, kv):
                pool = self._pool[kv.pool_layer]
                self._input = attend(self._queries, pool, self._batch, kv.group, attention)
            case ops.GatedLinear(gate, up, activation):
                self._input = act_and_mul(self._linear(gate, up), activation)
            case ops.RowParallelLinear(matrix, adds_to_hidden):
                if adds_to_hidden:
                    with self._tp.accumulating(self._hidden):
                        self._hidden += self._linear(matrix)
                else:
                    self._output = self._linear(matrix)
                    self._tp.all_reduce(self._output)
            case ops.AddNormalized(norm):
                self._hidden += self._normalized(self._output, norm)
            case ops.KeepSampled():
                self._hidden = self._hidden[self._batch.sampled_rows]
            case ops.LMHead(matrix):
                logits = self._input @ self._weights[matrix].T
                self._output = self._tp.gather_columns(logits, self._vocabulary)
            case _:
                assert_never(op)

    def _linear(self, *matrices: Weight) -> Tensor:
        return torch.cat([self._input @ self._weights[matrix].T for matrix in matrices], dim=1)

    def _normalized(self, rows: Tensor, norm: RMSNorm) -> Tensor:
        return rms_norm(rows, self._weights[norm.weight], norm.epsilon)

    def _store_kv(self, op: ops.StoreKV) -> None:
        qkv, norm, rope = self._output, op.attention.qk_norm, op.attention.rope
        if norm:
            scales = torch.stack([self._weights[norm.query], self._weights[norm.key]])
            qkv = qk_norm(qkv, scales, op.attention.head_shape.kv_heads, norm.epsilon)
        table = self._ropes[rope] if rope else None
        self._queries = store_kv(qkv, self._pool[op.kv.pool_layer], table, self._batch, op.kv.group)


def _read(weights: WeightReader, weight: Weight) -> Tensor:
    """An int8 matrix is dequantized, so it loses the same precision as on the other back ends."""
    if len(weight.shape) == 1:
        return weights.read_vector((weight,))
    return weights.read_matrix((weight,)).dequantized(weights.dtype)


def embed(table: Tensor, token_ids: Tensor, first_id: int) -> Tensor:
    """Looks tokens up in a table that starts at `first_id`. A token that it lacks gets zeros."""
    rows = token_ids - first_id
    is_own = (rows >= 0) & (rows < len(table))
    return table[rows * is_own].masked_fill_(~is_own[:, None], 0)


def rms_norm(rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    mean_square = rows.float().square().mean(dim=-1, keepdim=True)
    normalized = (rows * torch.rsqrt(mean_square + epsilon)).to(rows.dtype)
    return (normalized * weight).to(rows.dtype)


def qk_norm(qkv: Tensor, weights: Tensor, kv_heads: int, epsilon: float) -> Tensor:
    """weights: [query or key, head_dim]. The values stay as they are."""
    heads = qkv.unflatten(1, (-1, weights.shape[1]))
    queries, keys, values = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
    queries, keys = rms_norm(queries, weights[0], epsilon), rms_norm(keys, weights[1], epsilon)
    return torch.cat([queries, keys, values], dim=1).flatten(1)


def act_and_mul(gate_up: Tensor, activation: Activation) -> Tensor:
    gates, ups = gate_up.chunk(2, dim=1)
    match activation:
        case "silu":
            return functional.silu(gates) * ups
        case "gelu_tanh":
            return functional.gelu(gates, approximate="tanh") * ups
        case _:
            assert_never(activation)


def store_kv(qkv: Tensor, pool: Tensor, rope: Tensor | None, batch: Batch, group: int) -> Tensor:
    """Stores the keys and values, and returns the queries: [rows, heads, head_dim].

    qkv:  [rows, (heads + 2 * kv_heads) * head_dim]
    pool: [pool_blocks, kv_heads, key or value, block_tokens, head_dim]
    rope: [max_context, head_dim], or None in a layer without rope
    """
    kv_heads, head_dim = pool.shape[1], pool.shape[-1]
    heads: Tensor = qkv.unflatten(1, (-1, head_dim))
    queries, keys, values = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
    if rope is not None:
        angles = rope[batch.positions]
        queries, keys = _rotated(queries, angles), _rotated(keys, angles)
    entries, slots = np.divmod(batch.positions, BLOCK_TOKENS)
    blocks = batch.tables[group, batch.table_starts + entries]
    pool[blocks, :, 0, slots] = keys
    pool[blocks, :, 1, slots] = values
    return queries


def _rotated(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.unsqueeze(1).chunk(2, dim=2)
    left, right = heads.chunk(2, dim=2)
    return torch.cat([left * cos - right * sin, right * cos + left * sin], dim=2)


def attend(queries: Tensor, pool: Tensor, batch: Batch, group: int, attention: Attention) -> Tensor:
    """Returns [rows, heads * head_dim]. `group` says which block tables to use."""
    parts = []
    for first_row, end_row in pairwise(batch.span_starts.tolist()):
        context = int(batch.positions[end_row - 1]) + 1
        window = attention.window or context
        table = batch.tables[group, batch.table_starts[first_row] :][: blocks_for(context)]
        kv = pool[table].permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :context]
        # Blocks behind the window may hold NaN, which a weight of zero would not keep out.
        kv[:, :, : max(batch.positions[first_row] + 1 - window, 0)] = 0
        keys, values = kv  # Each: [kv_heads, context, head_dim]
        positions = torch.arange(context, device=pool.device)
        rows = max(SCORES_AT_ONCE // (queries.shape[1] * context), 1)
        for some_queries, their_positions in zip(
            queries[first_row:end_row].split(rows),
            positions[first_row - end_row :].split(rows),
            strict=True,
        ):
            distances = their_positions[:, None] - positions
            attended = functional.scaled_dot_product_attention(
                some_queries.transpose(0, 1),
                keys,
                values,
                attn_mask=(distances >= 0) & (distances < window),
                scale=attention.scale,
                enable_gqa=True,
            )
            parts.append(attended.transpose(0, 1).flatten(1))
    return torch.cat(parts)
