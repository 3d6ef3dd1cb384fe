"""Runs the model's operations as Triton kernels. Nothing here waits for the device, but `logits`.

On the device `cpu` the same kernels run under Triton's interpreter, which is how tests check them.
"""

from functools import partial
from pathlib import Path

import numpy as np
import torch
import triton
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from hotstage.engine.backends.cuda.graphs import GRAPH_ROWS, Graphs, padded_rows
from hotstage.engine.backends.cuda.inputs import InputBuffer
from hotstage.engine.backends.cuda.kernels import attention, rotary, rowwise
from hotstage.engine.backends.cuda.matmul import (
    CublasMatmul,
    ExactMatmul,
    Products,
    Timer,
    device_seconds,
)
from hotstage.engine.batch import Batch, flatten
from hotstage.engine.interface import EngineSettings
from hotstage.engine.pool import create_pool
from hotstage.engine.tensor_parallel.group import Group
from hotstage.engine.weights.reader import Matrix, Weights, random_matrix
from hotstage.models import spec as model
from hotstage.models.checkpoint import Checkpoint
from hotstage.step import MAX_STEP_SAMPLES, MAX_STEP_TOKENS, Span

VERSION = xxhash.xxh3_64_hexdigest(
    b"".join(source.read_bytes() for source in sorted(Path(__file__).parent.rglob("*.py")))
)


class CudaBackend:
    _product: Tensor

    def __init__(
        self, checkpoint: Checkpoint, weights: Weights, settings: EngineSettings, group: Group
    ) -> None:
        self._shape = shape = checkpoint.architecture.share(settings.ranks)
        self._group = group
        self._vocabulary = checkpoint.architecture.vocabulary
        self._ops = model.describe(shape)
        self._layer_ops = model.layer_ops(self._ops)
        self._device = device = torch.device(settings.device)
        self._dtype, self._are_int8 = weights.dtype, weights.are_int8
        self.ranks = settings.ranks
        self.exact = settings.products == "exact"
        self._products: Products = ExactMatmul(self._dtype) if self.exact else CublasMatmul()
        if device.type == "cuda":
            self.tune(device_seconds)  # While the memory for the weights is still free.
            torch.cuda.empty_cache()  # Or weights would be scattered over what it has left behind.

        # An operation's matrices lie side by side, as one. So do its vectors.
        self._matrices = self._read_matrices(weights)
        self._vectors = {
            named: torch.cat([weights.read(vector) for vector in named])
            for named in map(model.vectors_of, self._ops)
            if named
        }
        self._rope = torch.from_numpy(model.rope_table(shape, settings.max_context)).to(device)
        self._buffer = InputBuffer(
            group=shape.heads // shape.kv_heads,
            window=min(shape.window, settings.max_context),
            max_context=settings.max_context,
            device=device,
        )
        self.sampled_ids = torch.zeros(MAX_STEP_SAMPLES, dtype=torch.int32, device=device)
        self.kv, self._pool = create_pool(shape, settings, weights.identity)

        self._graphs = Graphs()
        hardware = torch.cuda.get_device_name(device) if self.kv.on_gpu else "interpreted"
        self.fingerprint = (
            f"{self.kv.layout.contents}, {hardware}, "
            f"{settings.products} products, Triton {triton.__version__}, kernels {VERSION}"
        )
        if self.kv.on_gpu:
            self.capture()

    def tune(self, timer: Timer) -> None:
        """On random matrices. A real one may be all zeros, and then any tile would look exact."""
        for product in model.distinct_products(self._shape):
            matrix = random_matrix(product.shape, self._dtype, self._device, is_int8=self._are_int8)
            if product.is_head:
                self._products.tune(matrix, torch.float32, MAX_STEP_SAMPLES, timer)
            else:
                self._products.tune(matrix, self._dtype, MAX_STEP_TOKENS, timer)

    def capture(self) -> None:
        """It writes to the pool. The largest comes first, so that the others fit its memory."""
        batch = flatten([Span(start=0, token_ids=[0], tables=[[0]], sampling=None)], [])
        for rows in reversed(GRAPH_ROWS):
            self._inputs = self._buffer.load(batch, rows)
            self._graphs.capture(rows, partial(self._launch, self._layer_ops))

    def begin(self, batch: Batch) -> None:
        self._inputs = self._buffer.load(batch, padded_rows(len(batch.positions)))

    @property
    def has_graph(self) -> bool:
        """For the batch that has begun. It is used only if all the layers are run at once."""
        return len(self._inputs.token_ids) in self._graphs

    def run(self, ops: range) -> None:
        if self.has_graph and ops.start == 0 and ops.stop >= self._layer_ops.stop:
            self._hidden = self._graphs.replay(len(self._inputs.token_ids))
            ops = range(self._layer_ops.stop, ops.stop)
        self._launch(ops)
        if len(self._ops) - 1 in ops:
            self._product = self._group.gather_columns(self._product, self._vocabulary)

    def device_logits(self) -> Tensor:
        return self._product

    def logits(self) -> NDArray[np.float32]:
        return self._product.cpu().numpy()

    def _read_matrices(self, weights: Weights) -> dict[tuple[model.Weight, ...], Matrix]:
        """Every matrix gets its memory before any is read.

        Otherwise torch would cut matrices out of the memory that reading had left in its cache.
        The holes between them, which can add up to gigabytes, would then be lost to the KV pool.
        """
        names = filter(None, dict.fromkeys(map(model.matrices_of, self._ops)))
        matrices = {named: self._empty_matrix(named) for named in names}
        for named, matrix in matrices.items():
            _copy(weights.read_matrix(named), into=matrix)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        return matrices

    def _empty_matrix(self, side_by_side: tuple[model.Weight, ...]) -> Matrix:
        columns, inner = sum(weight.shape[0] for weight in side_by_side), side_by_side[0].shape[1]
        dtype = torch.int8 if self._are_int8 else self._dtype
        numbers = torch.empty(columns, inner, dtype=dtype, device=self._device)
        return Matrix(
            numbers, torch.empty(columns, device=self._device) if self._are_int8 else None
        )

    def _launch(self, ops: range) -> Tensor:
        for index in ops:
            self._apply(self._ops[index], is_head=index >= self._layer_ops.stop)
        return self._hidden

    def _apply(self, op: model.Op, *, is_head: bool) -> None:
        inputs, epsilon = self._inputs, self._shape.norm_epsilon
        match op:
            case model.Embed():
                self._group.broadcast(self.sampled_ids)  # Only the first rank samples.
                table, first_id = self._matrix_of(op), self._group.rank * self._shape.vocabulary
                self._hidden = rowwise.embed(
                    table, first_id, inputs.token_ids, self.sampled_ids, self._dtype
                )
                self._group.sum(self._hidden)
            case model.Norm(scale):
                self._operand = rowwise.norm(self._hidden, self._vectors[scale,], epsilon)
            case model.Project():
                self._project(op, torch.float32 if is_head else self._dtype)
            case model.StoreKV(layer, head_norms):
                positions, norms = inputs.schedule.positions, self._vectors.get(head_norms)
                self._queries = rotary.store_kv(
                    self._product,
                    self._pool[layer],
                    self._rope,
                    positions,
                    inputs.blocks,
                    norms,
                    epsilon,
                )
            case model.Attend(layer):
                self._operand = attention.attend(self._queries, self._pool[layer], inputs.schedule)
            case model.Gate():
                self._operand = rowwise.gate(self._product)
            case model.ProjectBack():
                matrix = self._matrix_of(op)
                with self._group.summing(self._hidden):
                    self._products.multiply(self._operand, matrix, self._hidden, adds=True)
            case model.KeepSampled():
                self._hidden = self._hidden.index_select(0, inputs.sampled_rows)

    def _project(self, op: model.Project, dtype: torch.dtype) -> None:
        operand, matrix = self._operand, self._matrix_of(op)
        self._product = operand.new_empty(len(operand), len(matrix.numbers), dtype=dtype)
        if op.biases:
            self._product.copy_(self._vectors[op.biases])
        self._products.multiply(operand, matrix, self._product, adds=bool(op.biases))

    def _matrix_of(self, op: model.Op) -> Matrix:
        return self._matrices[model.matrices_of(op)]


def _copy(matrix: Matrix, into: Matrix) -> None:
    into.numbers.copy_(matrix.numbers)
    if into.scales is not None and matrix.scales is not None:
        into.scales.copy_(matrix.scales)
