"""Turns the model's operations into instructions, and gives each weight its place."""

import math
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from hotstage.engine.backends.cpu.target import LANES, PANEL
from hotstage.engine.backends.cpu.workspace import INSTRUCTION, NONE, Kind, Sizes, padded
from hotstage.models import spec as model
from hotstage.models.spec import Op, Weight

KINDS = {
    model.Embed: Kind.EMBED,
    model.Norm: Kind.NORM,
    model.Project: Kind.PROJECT,
    model.StoreKV: Kind.STORE_KV,
    model.Attend: Kind.ATTEND,
    model.Gate: Kind.GATE,
    model.ProjectBack: Kind.PROJECT_BACK,
    model.KeepSampled: Kind.KEEP_SAMPLED,
}
ALIGNMENT = 64  # Numbers. It is at least a panel and a cache line.

Group = tuple[Weight, ...]  # An operation's matrices or its vectors, which lie side by side as one.


class Layout:
    """Where each group starts. The matrices are in the order in which a step reads them."""

    def __init__(self, ops: list[Op], *, has_scales: bool) -> None:
        self.matrices: dict[Group, int] = {}
        self.vectors: dict[Group, int] = {}
        self.scales: dict[Group, int] = {}  # Of int8 matrices, among the vectors.
        self.gated = {
            model.matrices_of(op) for op, after in pairwise(ops) if isinstance(after, model.Gate)
        }
        self.matrix_numbers = self.vector_numbers = 0
        for group in dict.fromkeys(filter(None, map(model.matrices_of, ops))):
            self.matrices[group] = self.matrix_numbers
            self.matrix_numbers += padded(math.prod(_padded_shape(group)), ALIGNMENT)
            if has_scales:
                self.scales[group] = self._place_vector(group)
        for group in filter(None, map(model.vectors_of, ops)):
            self.vectors[group] = self._place_vector(group)

    def _place_vector(self, group: Group) -> int:
        at = self.vector_numbers
        numbers = sum(weight.shape[0] for weight in group) + LANES  # A last load may overhang.
        self.vector_numbers += padded(numbers, ALIGNMENT)
        return at


def assemble(ops: list[Op], layout: Layout, sizes: Sizes, layer_numbers: int) -> NDArray[np.void]:
    """An instruction for each operation. `layer_numbers` is the size of a layer of the pool."""
    in_layers = [model.matrices_of(op) for op in ops[:-1] if isinstance(op, model.Project)]
    # Rows of one band must keep clear of another's, whichever product each has got to.
    widest = max(_padded_shape(group)[1] for group in set(in_layers) - layout.gated)
    kv_end, layers_end = model.kv_stored_at(ops, ranks=1)[-1], model.layer_ops(ops).stop
    instructions = []
    at = inner = columns = 0
    for index, op in enumerate(ops):
        sampled_only, is_past_kv = index >= layers_end, kv_end <= index < layers_end
        matrices = model.matrices_of(op)
        if isinstance(op, model.StoreKV | model.Attend):
            at = op.layer * layer_numbers
        elif matrices:
            at = layout.matrices[matrices]
            inner, columns = _padded_shape(matrices)
        scales_at = layout.scales.get(matrices, NONE)
        vector_at = layout.vectors.get(model.vectors_of(op), NONE)
        kind = Kind.PROJECT_GATED if matrices in layout.gated else KINDS[type(op)]
        operand_at = sizes.back_at if kind is Kind.PROJECT_BACK else 0
        stride = columns if sampled_only or kind is Kind.PROJECT_BACK else widest + LANES
        places = at, operand_at, inner, columns, stride, scales_at, vector_at
        instructions.append((kind, sampled_only, is_past_kv, *places))
    return np.array(instructions, INSTRUCTION)


def _padded_shape(matrices: Group) -> tuple[int, int]:
    columns = sum(matrix.shape[0] for matrix in matrices)
    return padded(matrices[0].shape[1], 2), padded(columns, PANEL)
