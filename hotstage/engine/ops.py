"""Lowers a model spec to the list of operations that every back end runs.

Operations work on three buffers, each with a row for each token of the step:

    hidden  the residual stream
    input   what the next matmul reads
    output  what the last matmul wrote; after the final operation, the logits

An operation states all that a back end needs to run it, so its place in the list means nothing
but its turn. A back end runs any range of the list in one call.
"""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import accumulate
from typing import NamedTuple, assert_never

from hotstage.kv_cache.spec import Place
from hotstage.models.spec import (
    Activation,
    Attention,
    Ffn,
    GatedMlp,
    Mixer,
    ModelSpec,
    RMSNorm,
    Weight,
)


class Rows(Enum):
    """The rows that an operation works on."""

    ALL = 0
    NEEDED = 1  # All the KV is stored, so a back end may skip the rows that are not sampled.
    SAMPLED = 2  # The buffers hold only the sampled rows.


@dataclass(frozen=True, slots=True)
class _Op:
    rows: Rows = field(default=Rows.ALL, kw_only=True)


@dataclass(frozen=True, slots=True)
class Embed(_Op):
    """hidden = table[token ids] * scale, summed over the ranks, of which one has a token's row"""

    table: Weight
    scale: float


@dataclass(frozen=True, slots=True)
class Normalize(_Op):
    """input = norm(hidden)"""

    norm: RMSNorm


@dataclass(frozen=True, slots=True)
class ColumnParallelLinear(_Op):
    """output = input @ each matrix, side by side, plus its bias"""

    matrices: tuple[Weight, ...]
    biases: tuple[Weight, ...]


@dataclass(frozen=True, slots=True)
class StoreKV(_Op):
    """Splits output into queries, keys and values, applies QK-norm and rope, and stores the KV."""

    attention: Attention
    kv: Place


@dataclass(frozen=True, slots=True)
class Attend(_Op):
    """input = the queries' attention over the stored keys and values"""

    attention: Attention
    kv: Place


@dataclass(frozen=True, slots=True)
class GatedLinear(_Op):
    """input = activation(input @ gate) * (input @ up), both column-parallel"""

    gate: Weight
    up: Weight
    activation: Activation


@dataclass(frozen=True, slots=True)
class RowParallelLinear(_Op):
    """hidden += input @ matrix, or output = that; summed over the ranks"""

    matrix: Weight
    adds_to_hidden: bool


@dataclass(frozen=True, slots=True)
class AddNormalized(_Op):
    """hidden += norm(output)"""

    norm: RMSNorm


@dataclass(frozen=True, slots=True)
class KeepSampled(_Op):
    """Drops the rows of hidden that need no logits."""


@dataclass(frozen=True, slots=True)
class LMHead(_Op):
    """output = input @ matrix, with every rank's run of the vocabulary side by side"""

    matrix: Weight


Op = (
    Embed
    | Normalize
    | ColumnParallelLinear
    | StoreKV
    | Attend
    | GatedLinear
    | RowParallelLinear
    | AddNormalized
    | KeepSampled
    | LMHead
)


def lower(model: ModelSpec, places: Sequence[Place]) -> list[Op]:
    """Returns the model's operations. `places` gives each layer's cache group and pool layer."""
    ops: list[Op] = [Embed(model.embeddings, model.embedding_scale)]
    for layer, place in zip(model.layers, places, strict=True):
        norms = layer.norms
        ops += [Normalize(norms.pre_mixer), *_lower_mixer(layer.mixer, place, norms.post_mixer)]
        ops += [Normalize(norms.pre_ffn), *_lower_ffn(layer.ffn, norms.post_ffn)]
    kv_end = kv_stored_at(ops, tp_size=1)[-1]
    ops[kv_end:] = [replace(op, rows=Rows.NEEDED) for op in ops[kv_end:]]
    return [
        *ops,
        KeepSampled(rows=Rows.SAMPLED),
        Normalize(model.final_norm, rows=Rows.SAMPLED),
        LMHead(model.embeddings if model.tied_head else model.head, rows=Rows.SAMPLED),
    ]


def _lower_mixer(mixer: Mixer, place: Place, post_norm: RMSNorm | None) -> list[Op]:
    match mixer:
        case Attention():
            return [
                ColumnParallelLinear((mixer.query, mixer.key, mixer.value), mixer.biases),
                StoreKV(mixer, place),
                Attend(mixer, place),
                *_add_to_hidden(mixer.output, post_norm),
            ]
        case _:
            assert_never(mixer)


def _lower_ffn(ffn: Ffn, post_norm: RMSNorm | None) -> list[Op]:
    match ffn:
        case GatedMlp():
            gated = GatedLinear(ffn.gate, ffn.up, ffn.activation)
            return [gated, *_add_to_hidden(ffn.down, post_norm)]
        case _:
            assert_never(ffn)


def _add_to_hidden(matrix: Weight, post_norm: RMSNorm | None) -> list[Op]:
    if post_norm is None:
        return [RowParallelLinear(matrix, adds_to_hidden=True)]
    return [RowParallelLinear(matrix, adds_to_hidden=False), AddNormalized(post_norm)]


def kv_stored_at(ops: list[Op], tp_size: int) -> list[int]:
    """For each layer of the pool, how many operations must run to store it and those before it."""
    stores = {op.kv.pool_layer: index for index, op in enumerate(ops) if isinstance(op, StoreKV)}
    ends = list(accumulate((stores[layer] for layer in range(len(stores))), max))
    if tp_size > 1:  # The other ranks may lag, until the next all-reduce waits for them.
        sums = [index for index, op in enumerate(ops) if isinstance(op, RowParallelLinear)]
        ends = [sums[bisect(sums, index)] for index in ends]
    return [index + 1 for index in ends]


class Operands(NamedTuple):
    """An operation's weights. A back end joins its matrices into one, and its vectors too."""

    matrices: tuple[Weight, ...] = ()
    vectors: tuple[Weight, ...] = ()


def operands_of(op: Op) -> Operands:
    match op:
        case Embed(matrix) | RowParallelLinear(matrix) | LMHead(matrix):
            return Operands(matrices=(matrix,))
        case ColumnParallelLinear(matrices, biases):
            return Operands(matrices, biases)
        case GatedLinear(gate, up):
            return Operands(matrices=(gate, up))
        case Normalize(norm) | AddNormalized(norm):
            return Operands(vectors=(norm.weight,))
        case StoreKV(Attention(qk_norm=qk_norm)):
            return Operands(vectors=(qk_norm.query, qk_norm.key) if qk_norm else ())
        case Attend() | KeepSampled():
            return Operands()
        case _:
            assert_never(op)


def joined_shape(matrices: tuple[Weight, ...]) -> tuple[int, int]:
    """[N, K] of these matrices side by side."""
    return sum(matrix.shape[0] for matrix in matrices), matrices[0].shape[1]
