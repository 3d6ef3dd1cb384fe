"""The model, described once: a list of operations over named weights.

Operations work on three buffers with a row for each token of the step:

    hidden   the residual stream
    operand  the input of the next matrix product
    product  the output of the last one; after the final operation, the logits

A back end runs any range of the list in one call. With tensor parallelism each rank computes the
logits of its own run of the vocabulary, and the back end gathers them after the final operation.
"""

import math
from bisect import bisect
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hotstage.models.architecture import Architecture

EMBEDDINGS = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True, slots=True)
class Weight:
    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Embed:
    """hidden = table[token ids], summed over ranks: one has a token's row, and the rest give 0"""

    table: Weight


@dataclass(frozen=True, slots=True)
class Norm:
    """operand = hidden / its root mean square * scale"""

    scale: Weight


@dataclass(frozen=True, slots=True)
class Project:
    """product = operand @ each matrix, side by side, plus its bias"""

    matrices: tuple[Weight, ...]
    biases: tuple[Weight, ...] = ()


@dataclass(frozen=True, slots=True)
class StoreKV:
    """Split product into queries, keys and values; rotate the first two; store the last two."""

    layer: int
    head_norms: tuple[Weight, ...] = ()  # Scales for a norm of each query and key, before rotating.


@dataclass(frozen=True, slots=True)
class Attend:
    """operand = the queries' attention over the stored keys and values"""

    layer: int


@dataclass(frozen=True, slots=True)
class Gate:
    """operand = silu(left half of product) * right half"""


@dataclass(frozen=True, slots=True)
class ProjectBack:
    """hidden += operand @ matrix, summed over a tensor-parallel worker's ranks"""

    matrix: Weight


@dataclass(frozen=True, slots=True)
class KeepSampled:
    """Drop the rows of hidden whose next token nobody asked for."""


Op = Embed | Norm | Project | StoreKV | Attend | Gate | ProjectBack | KeepSampled


def describe(model: Architecture) -> list[Op]:
    embedding = Weight(EMBEDDINGS, (model.vocabulary, model.hidden))
    head = embedding if model.tied_head else Weight(HEAD, embedding.shape)
    ops: list[Op] = [Embed(embedding)]
    for layer in range(model.layers):
        ops += _describe_layer(model, layer)
    ops += [KeepSampled(), Norm(Weight("model.norm.weight", (model.hidden,))), Project((head,))]
    return ops


def _describe_layer(model: Architecture, layer: int) -> list[Op]:
    def weight(name: str, *shape: int) -> Weight:
        return Weight(f"model.layers.{layer}.{name}.weight", shape)

    query = weight("self_attn.q_proj", model.heads * model.head_dim, model.hidden)
    key = weight("self_attn.k_proj", model.kv_heads * model.head_dim, model.hidden)
    value = weight("self_attn.v_proj", model.kv_heads * model.head_dim, model.hidden)
    gate = weight("mlp.gate_proj", model.intermediate, model.hidden)
    up = weight("mlp.up_proj", model.intermediate, model.hidden)
    biases = tuple(
        Weight(matrix.name.removesuffix("weight") + "bias", matrix.shape[:1])
        for matrix in (query, key, value)
    )
    norms = weight("self_attn.q_norm", model.head_dim), weight("self_attn.k_norm", model.head_dim)
    return [
        Norm(weight("input_layernorm", model.hidden)),
        Project((query, key, value), biases if model.has_qkv_biases else ()),
        StoreKV(layer, norms if model.has_head_norms else ()),
        Attend(layer),
        ProjectBack(weight("self_attn.o_proj", model.hidden, model.heads * model.head_dim)),
        Norm(weight("post_attention_layernorm", model.hidden)),
        Project((gate, up)),
        Gate(),
        ProjectBack(weight("mlp.down_proj", model.hidden, model.intermediate)),
    ]


def layer_ops(ops: list[Op]) -> range:
    """All that comes before the output head."""
    return range(ops.index(KeepSampled()))


def kv_stored_at(ops: list[Op], ranks: int) -> list[int]:
    """For each layer, how many operations must have run before its KV is sure to be stored."""
    stores = [index for index, op in enumerate(ops) if isinstance(op, StoreKV)]
    if ranks == 1:
        return [index + 1 for index in stores]
    # The other ranks may lag, until the next sum makes this one wait for them.
    sums = [index for index, op in enumerate(ops) if isinstance(op, ProjectBack)]
    return [sums[bisect(sums, index)] + 1 for index in stores]


def matrices_of(op: Op) -> tuple[Weight, ...]:
    match op:
        case Embed(matrix) | ProjectBack(matrix):
            return (matrix,)
        case Project(matrices):
            return matrices
        case _:
            return ()


def vectors_of(op: Op) -> tuple[Weight, ...]:
    match op:
        case Norm(scale):
            return (scale,)
        case Project(biases=vectors) | StoreKV(head_norms=vectors):
            return vectors
        case _:
            return ()


@dataclass(frozen=True, slots=True)
class Product:
    """A kind of matrix product. Most are repeated in every layer."""

    shape: tuple[int, int]  # [columns, inner], of an operation's matrices side by side.
    adds: bool  # To what its output already holds: the residual stream, or biases.
    is_head: bool


def distinct_products(model: Architecture) -> list[Product]:
    ops, products = describe(model), []
    for op in ops:
        if isinstance(op, Project | ProjectBack):
            matrices = matrices_of(op)
            shape = sum(matrix.shape[0] for matrix in matrices), matrices[0].shape[1]
            adds = isinstance(op, ProjectBack) or bool(op.biases)
            products.append(Product(shape, adds, is_head=op is ops[-1]))
    return list(dict.fromkeys(products))


def all_weights(model: Architecture) -> list[Weight]:
    """Each weight once, in the order of first use."""
    ops = describe(model)
    return list(dict.fromkeys(weight for op in ops for weight in matrices_of(op) + vectors_of(op)))


def parameter_count(model: Architecture) -> int:
    return sum(math.prod(weight.shape) for weight in all_weights(model))


def layer_and_head_parameters(model: Architecture) -> tuple[int, int]:
    """Those that a step multiplies by. It reads only a row of the embeddings for each token."""
    head = model.vocabulary * model.hidden
    return parameter_count(model) - head * (1 if model.tied_head else 2), head


def rope_table(model: Architecture, positions: int) -> NDArray[np.float32]:
    """[positions, head_dim]: the cosine of each pair's angle, then its sine."""
    frequencies = np.array(model.rope_frequencies, dtype=np.float32)
    # The angles are rounded to float32 because they were when the model was trained.
    angles = np.outer(np.arange(positions, dtype=np.float32), frequencies).astype(np.float64)
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
