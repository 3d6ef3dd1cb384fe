"""The model in plain PyTorch, on any device: the readable twin of the tuned back ends.

torch picks its order of summation by shape, so results depend slightly on the batch.
"""

from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from hotstage.engine.batch import Batch
from hotstage.engine.interface import EngineSettings
from hotstage.engine.pool import create_pool
from hotstage.engine.tensor_parallel.group import Group
from hotstage.engine.weights.reader import Weights
from hotstage.kv_cache.block_pool import BLOCK_TOKENS, blocks_for
from hotstage.models import spec as model
from hotstage.models.architecture import Architecture
from hotstage.models.checkpoint import Checkpoint

SCORES_AT_ONCE = 1 << 26  # Of attention. All those of a long prompt would not fit beside the pool.


class ReferenceBackend:
    exact = False
    _product: Tensor

    def __init__(
        self, checkpoint: Checkpoint, weights: Weights, settings: EngineSettings, group: Group
    ) -> None:
        torch.set_num_threads(settings.threads)
        self._shape = shape = checkpoint.architecture.share(settings.ranks)
        self._group = group
        self._vocabulary = checkpoint.architecture.vocabulary
        self._device = torch.device(settings.device)
        self._ops = model.describe(shape)
        self._weights = {weight: _read(weights, weight) for weight in model.all_weights(shape)}
        rope = torch.from_numpy(model.rope_table(shape, settings.max_context))
        self._rope = rope.to(self._device, weights.dtype)
        self.kv, self._pool = create_pool(shape, settings, weights.identity)
        self.fingerprint = f"{self.kv.layout.contents}, {self._device.type}"
        self.ranks = settings.ranks

    def begin(self, batch: Batch) -> None:
        self._batch = batch

    @torch.inference_mode()
    def run(self, ops: range) -> None:
        for index in ops:
            self._apply(self._ops[index])
        if len(self._ops) - 1 in ops:
            self._product = self._group.gather_columns(self._product, self._vocabulary)
        # The engine now reports these layers' KV as stored, and copies run on another stream.
        torch.get_device_module(self._device).synchronize()

    def logits(self) -> NDArray[np.float32]:
        return self._product.float().cpu().numpy()

    def _apply(self, op: model.Op) -> None:
        match op:
            case model.Embed(table):
                first_id = self._group.rank * self._shape.vocabulary
                token_ids = torch.from_numpy(self._batch.token_ids).to(self._device)
                self._hidden = embed(self._weights[table], token_ids, first_id)
                self._group.sum(self._hidden)
            case model.Norm(scale):
                self._operand = norm(self._hidden, self._weights[scale], self._shape.norm_epsilon)
            case model.Project(matrices, biases):
                products = [self._operand @ self._weights[matrix].T for matrix in matrices]
                self._product = torch.cat(products, dim=1)
                if biases:
                    self._product += torch.cat([self._weights[bias] for bias in biases])
            case model.StoreKV(layer, head_norms):
                if head_norms:
                    scales = torch.stack([self._weights[scale] for scale in head_norms])
                    self._product = norm_heads(self._product, scales, self._shape)
                self._queries = store_kv(self._product, self._pool[layer], self._rope, self._batch)
            case model.Attend(layer):
                window = self._shape.window
                self._operand = attend(self._queries, self._pool[layer], self._batch, window)
            case model.Gate():
                self._operand = gate(self._product)
            case model.ProjectBack(matrix):
                with self._group.summing(self._hidden):
                    self._hidden += self._operand @ self._weights[matrix].T
            case model.KeepSampled():
                self._hidden = self._hidden[self._batch.sampled_rows]


def _read(weights: Weights, weight: model.Weight) -> Tensor:
    """An int8 matrix is widened again, so it loses what the other back ends' do."""
    if len(weight.shape) == 1 or not weights.are_int8:
        return weights.read(weight)
    return weights.read_matrix((weight,)).widened(weights.dtype)


def embed(table: Tensor, token_ids: Tensor, first_id: int) -> Tensor:
    """The table has the tokens from `first_id` on. A token that it lacks gets zeros."""
    rows = token_ids - first_id
    is_own = (rows >= 0) & (rows < len(table))
    return table[rows * is_own].masked_fill_(~is_own[:, None], 0)


def norm(hidden: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    mean_square = hidden.float().square().mean(dim=-1, keepdim=True)
    return (hidden * torch.rsqrt(mean_square + epsilon)).to(hidden.dtype) * scale


def norm_heads(product: Tensor, scales: Tensor, shape: Architecture) -> Tensor:
    """scales: [queries' or keys', head_dim]. The values stay as they are."""
    heads = product.unflatten(1, (-1, shape.head_dim))
    queries, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
    queries = norm(queries, scales[0], shape.norm_epsilon)
    keys = norm(keys, scales[1], shape.norm_epsilon)
    return torch.cat([queries, keys, values], dim=1).flatten(1)


def gate(product: Tensor) -> Tensor:
    gates, values = product.chunk(2, dim=1)
    return functional.silu(gates) * values


def store_kv(product: Tensor, pool: Tensor, rope: Tensor, batch: Batch) -> Tensor:
    """Returns the rotated queries: [rows, heads, head_dim].

    product: [rows, (heads + 2 * kv_heads) * head_dim]
    pool:    [pool_blocks, kv_heads, key or value, block_tokens, head_dim]
    """
    kv_heads, head_dim = pool.shape[1], pool.shape[-1]
    heads = product.unflatten(1, (-1, head_dim))
    queries, keys, values = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
    entries, slots = np.divmod(batch.positions, BLOCK_TOKENS)
    blocks, angles = batch.tables[batch.table_starts + entries], rope[batch.positions]
    pool[blocks, :, 0, slots] = _rotated(keys, angles)
    pool[blocks, :, 1, slots] = values
    return _rotated(queries, angles)


def _rotated(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.unsqueeze(1).chunk(2, dim=2)
    left, right = heads.chunk(2, dim=2)
    return torch.cat([left * cos - right * sin, right * cos + left * sin], dim=2)


def attend(queries: Tensor, pool: Tensor, batch: Batch, window: int) -> Tensor:
    """[rows, heads * head_dim]. A token sees `window` tokens, itself included."""
    parts = []
    for first_row, end_row in pairwise(batch.span_starts.tolist()):
        context = int(batch.positions[end_row - 1]) + 1
        table = batch.tables[batch.table_starts[first_row] :][: blocks_for(context)]
        # Each: [kv_heads, context, head_dim]
        keys, values = pool[table].permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :context]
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
                enable_gqa=True,
            )
            parts.append(attended.transpose(0, 1).flatten(1))
    return torch.cat(parts)
