"""The model in plain PyTorch, on any device: the readable twin of the tuned back ends.

torch picks its order of summation by shape, so results depend slightly on the batch.
"""

from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from hotstage.core.blocks import BLOCK_TOKENS, blocks_for
from hotstage.engine import model
from hotstage.engine.batch import Batch
from hotstage.engine.checkpoint import Checkpoint
from hotstage.engine.interface import EngineSettings
from hotstage.engine.pool import create_pool
from hotstage.engine.weights import Weights


class ReferenceBackend:
    exact = False

    def __init__(self, checkpoint: Checkpoint, weights: Weights, settings: EngineSettings) -> None:
        torch.set_num_threads(settings.threads)
        self._shape = shape = checkpoint.architecture
        self.ranks = settings.ranks
        self._device = torch.device(settings.device)
        self._ops = model.describe(shape)
        self._weights = {
            weight: weights.read(weight).to(self._device) for weight in model.all_weights(shape)
        }
        self._rope = torch.from_numpy(model.rope_table(shape, settings.max_context))
        self._rope = self._rope.to(self._device, weights.dtype)
        self.kv, self._pool = create_pool(shape, settings, checkpoint.identity())
        self.fingerprint = f"{self.kv.layout.contents}, {self._device.type}"

    def begin(self, batch: Batch) -> None:
        self._batch = batch
        self._positions = self._on_device(batch.positions)
        self._tables = self._on_device(batch.tables)
        table_entries = self._on_device(batch.table_starts) + self._positions // BLOCK_TOKENS
        self._row_blocks = self._tables[table_entries]

    @torch.inference_mode()
    def run(self, ops: range) -> None:
        for index in ops:
            self._apply(self._ops[index])

    def logits(self) -> NDArray[np.float32]:
        return self._product.float().cpu().numpy()

    def _apply(self, op: model.Op) -> None:
        match op:
            case model.Embed(table):
                self._hidden = self._weights[table][self._on_device(self._batch.token_ids)]
            case model.Norm(scale):
                self._operand = self._normalized(self._hidden) * self._weights[scale]
            case model.Project(matrices):
                products = [self._operand @ self._weights[matrix].T for matrix in matrices]
                self._product = torch.cat(products, dim=1)
            case model.StoreKV(layer):
                self._store_kv(self._pool[layer])
            case model.Attend(layer):
                spans = pairwise(self._batch.span_starts.tolist())
                self._operand = torch.cat([self._attend(self._pool[layer], *s) for s in spans])
            case model.Gate():
                gate, up = self._product.chunk(2, dim=1)
                self._operand = functional.silu(gate) * up
            case model.ProjectBack(matrix):
                self._hidden = self._hidden + self._operand @ self._weights[matrix].T
            case model.KeepSampled():
                self._hidden = self._hidden[self._on_device(self._batch.sampled_rows)]

    def _normalized(self, hidden: Tensor) -> Tensor:
        mean_square = hidden.float().square().mean(dim=1, keepdim=True)
        return (hidden * torch.rsqrt(mean_square + self._shape.norm_epsilon)).to(hidden.dtype)

    def _store_kv(self, pool: Tensor) -> None:
        shape = self._shape
        heads = self._product.unflatten(1, (-1, shape.head_dim))
        queries, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        self._queries = self._rotated(queries)
        slots = self._positions % BLOCK_TOKENS
        pool[self._row_blocks, :, 0, slots] = self._rotated(keys)
        pool[self._row_blocks, :, 1, slots] = values

    def _rotated(self, heads: Tensor) -> Tensor:
        """heads: [rows, heads, head_dim]"""
        cos, sin = self._rope[self._positions].unsqueeze(1).chunk(2, dim=2)
        left, right = heads.chunk(2, dim=2)
        return torch.cat([left * cos - right * sin, right * cos + left * sin], dim=2)

    def _attend(self, pool: Tensor, first_row: int, end_row: int) -> Tensor:
        """One span's attention: [its rows, heads * head_dim]."""
        context = int(self._batch.positions[end_row - 1]) + 1
        table = self._tables[self._batch.table_starts[first_row] :][: blocks_for(context)]
        # Each: [kv_heads, context, head_dim]
        keys, values = pool[table].permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :context]
        queries = self._queries[first_row:end_row].transpose(0, 1)
        key_positions = torch.arange(context, device=self._device)
        visible = key_positions <= self._positions[first_row:end_row, None]
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, attn_mask=visible, enable_gqa=True
        )
        return attended.transpose(0, 1).flatten(1)

    def _on_device(self, indices: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(indices).to(self._device)
