"""The model spec: what a model computes, layer by layer, and with which weights.

A file in `families/` builds it from a config.json. The back ends' operations, the layout of the KV
cache, and the model's size and costs are all derived from it. It holds no tensor.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from hotstage.errors import SetupError
from hotstage.models.rope import Rope

Format = Literal["float", "int8"]  # The engine's dtype, or int8 with a scale for each output.
Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True, slots=True)
class Weight:
    """One tensor of the checkpoint, in the form in which a back end holds it."""

    name: str
    shape: tuple[int, ...]  # A matrix is [N, K]: its outputs, then its inputs.
    shard_axis: int | None = None  # Tensor parallelism cuts this axis. None: every rank has it all.
    format: Format = "float"
    offset: float = 0.0  # Added to a vector in float32 when it is loaded.


@dataclass(frozen=True, slots=True)
class RMSNorm:
    weight: Weight
    epsilon: float


@dataclass(frozen=True, slots=True)
class QKNorm:
    """An RMSNorm of each head's query and key, before rope."""

    query: Weight
    key: Weight
    epsilon: float


class HeadShape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def queries_per_kv(self) -> int:
        return self.heads // self.kv_heads

    @property
    def kv_elements(self) -> int:
        """The number of elements in one token's keys and values, in one layer."""
        return 2 * self.kv_heads * self.head_dim


@dataclass(frozen=True, slots=True, kw_only=True)
class Attention:
    """Causal grouped-query attention."""

    query: Weight
    key: Weight
    value: Weight
    biases: tuple[Weight, ...]  # Of those three, or empty.
    qk_norm: QKNorm | None
    output: Weight
    head_dim: int
    scale: float  # Multiplies the scores before the softmax.
    window: int | None  # A query sees this many tokens, itself included. None is full attention.
    rope: Rope | None

    @property
    def head_shape(self) -> HeadShape:
        heads, kv_heads = (matrix.shape[0] // self.head_dim for matrix in (self.query, self.key))
        return HeadShape(heads, kv_heads, self.head_dim)


@dataclass(frozen=True, slots=True, kw_only=True)
class GatedMlp:
    """down(activation(gate(x)) * up(x)): SwiGLU with silu, and GeGLU with GELU."""

    gate: Weight
    up: Weight
    down: Weight
    activation: Activation

    @property
    def intermediate(self) -> int:
        return self.gate.shape[0]


# A new kind of block joins one of these. mypy then names each match that must learn it.
Mixer: TypeAlias = Attention
Ffn: TypeAlias = GatedMlp


@dataclass(frozen=True, slots=True, kw_only=True)
class Norms:
    """The norms of each block's input and, if there are any, of its output."""

    pre_mixer: RMSNorm
    post_mixer: RMSNorm | None = None
    pre_ffn: RMSNorm
    post_ffn: RMSNorm | None = None


@dataclass(frozen=True, slots=True)
class Layer:
    """Two blocks, each of which adds its output to the residual stream."""

    norms: Norms
    mixer: Mixer  # It mixes information between tokens.
    ffn: Ffn  # It treats each token by itself.


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    """A decoder-only model, or the shard of one that a tensor-parallel rank computes."""

    embeddings: Weight
    embedding_scale: float
    layers: tuple[Layer, ...]
    final_norm: RMSNorm
    head: Weight
    tied_head: bool  # If so, the embeddings serve as the head, and `head` is not loaded.
    max_positions: int

    @property
    def vocabulary(self) -> int:
        return self.embeddings.shape[0]

    @property
    def hidden(self) -> int:
        return self.embeddings.shape[1]

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers]

    @property
    def head_shape(self) -> HeadShape:
        """The shape that every layer's attention has, since the KV pool has one size of block."""
        shape, *others = {attention.head_shape for attention in self.attentions}
        if others:
            raise SetupError("Hotstage cannot yet run layers whose heads differ in size or number.")
        return shape

    def weights(self) -> list[Weight]:
        """Each weight that is loaded, once."""
        return [one for one in weights_in(self) if not (self.tied_head and one == self.head)]

    def ropes(self) -> list[Rope]:
        """Each rope that some layer uses, once."""
        return list(dict.fromkeys(one.rope for one in self.attentions if one.rope))

    def distinct_layers(self) -> list[Layer]:
        """One layer of each kind, where a kind is everything but the names of its weights."""
        nameless = _map_weights(self.layers, lambda weight: replace(weight, name=""))
        return list(dict.fromkeys(nameless))

    def divides_by(self, tp_size: int) -> bool:
        return all(
            layer.mixer.head_shape.kv_heads % tp_size == 0 and layer.ffn.intermediate % tp_size == 0
            for layer in self.layers
        )

    def shard(self, tp_size: int) -> Self:
        """The narrower model that each rank computes. The ranks' outputs are summed.

        Each rank also has an equal run of the vocabulary, in both the embeddings and the head.
        Where the vocabulary does not divide, the last run is padded with zeros.
        """

        def cut(weight: Weight) -> Weight:
            shape = list(weight.shape)
            if weight.shard_axis is not None:
                shape[weight.shard_axis] = math.ceil(shape[weight.shard_axis] / tp_size)
            return replace(weight, shape=tuple(shape))

        assert self.divides_by(tp_size)
        shard: Self = _map_weights(self, cut)
        return shard

    def quantized(self, quantization: Literal["none", "int8"]) -> Self:
        """The model with its matrices in the format that `model.quantization` asks for."""

        def convert(weight: Weight) -> Weight:
            return replace(weight, format="int8") if len(weight.shape) == 2 else weight

        return self if quantization == "none" else _map_weights(self, convert)

    def with_vocabulary(self, tokens: int) -> Self:
        shape = tokens, self.hidden
        embeddings, head = replace(self.embeddings, shape=shape), replace(self.head, shape=shape)
        return replace(self, embeddings=embeddings, head=head)


def weights_in(node: Any) -> list[Weight]:
    """The weights in any part of a spec, in the order of its fields."""
    found: list[Weight] = []
    _map_weights(node, found.append)
    return found


def _map_weights(node: Any, change: Callable[[Weight], Any]) -> Any:
    """A copy of any part of a spec, with each of its weights changed."""
    if isinstance(node, Weight):
        return change(node)
    if isinstance(node, tuple):
        return tuple(_map_weights(part, change) for part in node)
    if is_dataclass(node) and not isinstance(node, Rope | type):
        parts = {one.name: _map_weights(getattr(node, one.name), change) for one in fields(node)}
        return replace(node, **parts)
    return node
