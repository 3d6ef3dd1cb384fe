"""Turns the model's operations into instructions, and packs its weights for the kernels."""

import numpy as np
import torch
from numpy.typing import NDArray

from hotstage.engine import model
from hotstage.engine.cpu.target import PANEL
from hotstage.engine.cpu.workspace import INSTRUCTION, Kind, Numbers, aligned_zeros, padded
from hotstage.engine.model import Op, Weight
from hotstage.engine.weights import Weights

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

Group = tuple[Weight, ...]  # An operation's weights. Matrices are packed side by side, as one.


def pack_weights(ops: list[Op], weights: Weights) -> Numbers:
    """All the weights in one array, in the order in which a step reads them."""
    starts, size = _lay_out(ops)
    storage = aligned_zeros(size, np.uint16 if weights.dtype is torch.bfloat16 else np.float32)
    packed = torch.from_numpy(storage).view(weights.dtype)
    for group, start in starts.items():
        tensors = [weights.read(weight) for weight in group]
        numbers = tensors[0] if tensors[0].ndim == 1 else _as_panels(torch.cat(tensors))
        packed[start : start + numbers.numel()].view(numbers.shape).copy_(numbers)
    return storage


def assemble(ops: list[Op], layer_numbers: int) -> NDArray[np.void]:
    """An instruction for each operation. `layer_numbers` is the size of a layer of the pool."""
    starts, _ = _lay_out(ops)
    instructions = []
    sampled_only = False
    at = inner = columns = 0
    for op in ops:
        sampled_only |= isinstance(op, model.KeepSampled)
        if isinstance(op, model.StoreKV | model.Attend):
            at = op.layer * layer_numbers
        elif group := model.weights_of(op):
            at = starts[group]
            inner, columns = _padded_shape(group)
        instructions.append((KINDS[type(op)], sampled_only, at, inner, columns))
    return np.array(instructions, INSTRUCTION)


def _lay_out(ops: list[Op]) -> tuple[dict[Group, int], int]:
    """Where each group of weights starts, and their total size."""
    starts: dict[Group, int] = {}
    size = 0
    for group in map(model.weights_of, ops):
        if group and group not in starts:
            starts[group] = size
            inner, columns = _padded_shape(group)
            size += padded(inner * columns, 64)
    return starts, size


def _padded_shape(group: Group) -> tuple[int, int]:
    shape = group[0].shape
    columns = padded(sum(weight.shape[0] for weight in group), PANEL)
    return 1 if len(shape) == 1 else padded(shape[1], 2), columns


def _as_panels(matrix: torch.Tensor) -> torch.Tensor:
    """From [columns, inner] to the order in which `add_two_terms` reads.

    float32: [panels, inner / 2, 2, PANEL]
    bf16:    [panels, inner / 2, PANEL, 2]
    """
    columns, inner = matrix.shape
    matrix = torch.nn.functional.pad(matrix, (0, inner % 2, 0, -columns % PANEL))
    pairs = matrix.reshape(-1, PANEL, matrix.shape[1] // 2, 2).transpose(1, 2)
    return pairs if matrix.dtype is torch.bfloat16 else pairs.transpose(2, 3)
