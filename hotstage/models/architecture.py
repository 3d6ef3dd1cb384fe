"""A model's shape, read from its config.json.

transformers' own config classes import torch, which would cost the launcher and the router
seconds and hundreds of megabytes each. Tests compare this reading with theirs.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from hotstage.errors import SetupError
from hotstage.models.quantization import unsupported_quantization

SUPPORTED = (
    "Choose a Llama 2, Llama 3 (or SmolLM2), Mistral, Qwen2, Qwen2.5 or Qwen3 model that is not a "
    "mixture of experts, with weights in 16 or 32 bits or in FP8."
)
# Keys that transformers obeys in any family, with what they ask for.
UNSUPPORTED_KEYS = {
    "attention_bias": "biases in its projections",
    "mlp_bias": "biases in its projections",
    "attention_chunk_size": "chunked attention",
    "per_layer_config": "layers that differ from each other",
    "kv_sharing_modes": "KV that layers share",
    "num_kv_shared_layers": "KV that layers share",
    "configuration_files": "another file in place of config.json",
    "transformers_weights": "a file of weights with a name of its own",
}


@dataclass(frozen=True, slots=True)
class Family:
    class_name: str
    defaults: dict[str, Any]  # Those of transformers that differ between families.
    has_qkv_biases: bool = False
    has_head_norms: bool = False


_MISTRAL = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = {"max_position_embeddings": 32_768, "num_key_value_heads": 32}
FAMILIES = {
    "llama": Family("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": Family("MistralForCausalLM", _MISTRAL),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, has_qkv_biases=True),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, has_head_norms=True),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Architecture:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    max_positions: int
    window: int  # A token sees this many, itself included.
    norm_epsilon: float
    tied_head: bool
    has_qkv_biases: bool
    has_head_norms: bool  # On each head's query and key.
    rope_frequencies: tuple[float, ...]  # Radians per position, for each pair of dimensions.

    @property
    def kv_numbers(self) -> int:
        """In one token's keys and values, in one layer."""
        return 2 * self.kv_heads * self.head_dim

    def divides_by(self, ranks: int) -> bool:
        return self.kv_heads % ranks == 0 and self.intermediate % ranks == 0

    def share(self, ranks: int) -> Self:
        """What each of so many ranks computes: a narrower model, whose outputs are summed.

        Each rank also has an equal run of the vocabulary, in both the embeddings and the head.
        Where the vocabulary does not divide, the last run is padded with zeros.
        """
        assert self.divides_by(ranks)
        return replace(
            self,
            heads=self.heads // ranks,
            kv_heads=self.kv_heads // ranks,
            intermediate=self.intermediate // ranks,
            vocabulary=math.ceil(self.vocabulary / ranks),
        )


def read_architecture(config: dict[str, Any], model: str) -> Architecture:
    try:
        unsupported = _unsupported_feature(config)
        if not unsupported:
            return _architecture(config)
    except KeyError as missing:
        raise SetupError(
            f"The config.json of {model} has no {missing}. Save the model again with transformers."
        ) from None
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise SetupError(
            f"The config.json of {model} has a value that makes no sense ({error}). "
            "Save the model again with transformers."
        ) from None
    raise SetupError(f"{model} uses {unsupported}, which Hotstage cannot run. {SUPPORTED}")


def _architecture(config: dict[str, Any]) -> Architecture:
    family = FAMILIES[config["model_type"]]
    config = family.defaults | config
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    (window,) = _windows(config)
    return Architecture(
        layers=config["num_hidden_layers"],
        hidden=config["hidden_size"],
        intermediate=config["intermediate_size"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        vocabulary=config["vocab_size"],
        max_positions=config["max_position_embeddings"],
        window=window,
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        tied_head=config.get("tie_word_embeddings", False),
        has_qkv_biases=family.has_qkv_biases,
        has_head_norms=family.has_head_norms,
        rope_frequencies=_rope_frequencies(_rope_settings(config), head_dim),
    )


def _unsupported_feature(config: dict[str, Any]) -> str | None:
    model_type = config.get("model_type")
    if model_type not in FAMILIES:
        return f"the architecture {model_type!r}{_kind_of(config)}"
    family, names = FAMILIES[model_type], config.get("architectures")
    if names and family.class_name not in names:
        return f"the architecture {names[0]!r}"
    config = family.defaults | config
    for key, feature in UNSUPPORTED_KEYS.items():
        if config.get(key):
            return f"{feature} ({key})"
    if config.get("hidden_act", "silu") != "silu":
        return f"the activation {config['hidden_act']!r}"
    return (
        unsupported_quantization(config)
        or _unsupported_attention(config)
        or _unsupported_rope(_rope_settings(config))
    )


def _unsupported_attention(config: dict[str, Any]) -> str | None:
    if not config.get("is_causal", True):
        return "attention that also looks ahead (is_causal)"
    if config.get("use_sliding_window") or len(_windows(config)) > 1:
        return "a sliding window in some of its layers"
    kinds = set(config.get("layer_types") or ()) - {"full_attention"}
    if config["model_type"] == "mistral":
        kinds.discard("sliding_attention")
    if kinds:
        return f"layers of the type {min(kinds)!r}"
    # In a Llama, transformers applies a window to the answer but not to the prompt.
    whole = config["max_position_embeddings"]
    if config["model_type"] == "llama" and (config.get("sliding_window") or whole) < whole:
        return "a sliding window in a Llama (sliding_window)"
    return None


def _unsupported_rope(rope: dict[str, Any]) -> str | None:
    if any(isinstance(value, dict) for value in rope.values()):
        return "rope settings for each type of layer"
    if rope["rope_type"] not in ("default", "linear", "llama3"):
        return f"the rope scaling {rope['rope_type']!r}"
    if rope["partial_rotary_factor"] not in (None, 1):
        return "rope on a part of each head (partial_rotary_factor)"
    return None


def _windows(config: dict[str, Any]) -> set[int]:
    """How far the layers see. Ministral is a Mistral that has a window in only some of them."""
    whole = config["max_position_embeddings"]
    if config["model_type"] != "mistral":
        return {whole}
    window = min(config["sliding_window"] or whole, whole)
    kinds = config.get("layer_types") or ["sliding_attention"]
    return {window if kind == "sliding_attention" else whole for kind in kinds}


def _kind_of(config: dict[str, Any]) -> str:
    keys = " ".join(key for key, value in config.items() if value)
    if any(word in keys for word in ("mamba", "ssm", "state_size", "conv")):
        return ", a hybrid or state-space model"
    return ", a mixture of experts" if "experts" in keys else ""


def _rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """In the spelling of transformers 5, and with its order of precedence."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    original = "original_max_position_embeddings"
    defaults = {
        "rope_theta": config.get("rope_theta", 10_000.0),
        "rope_type": given.get("type", "default"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        original: config["max_position_embeddings"],
    }
    overrides = {original: config[original]} if original in config else {}
    return defaults | given | overrides


def _rope_frequencies(rope: dict[str, Any], head_dim: int) -> tuple[float, ...]:
    frequencies = rope["rope_theta"] ** (-np.arange(0, head_dim, 2) / head_dim)
    if rope["rope_type"] == "linear":
        frequencies /= rope["factor"]
    elif rope["rope_type"] == "llama3":
        # Pairs that turn often within the original context keep their speed. Those that
        # hardly turn are slowed by the whole factor, and those in between are blended.
        turns = frequencies * rope["original_max_position_embeddings"] / math.tau
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0.0, 1.0])
        frequencies *= kept + (1 - kept) / rope["factor"]
    return tuple(frequencies.tolist())
