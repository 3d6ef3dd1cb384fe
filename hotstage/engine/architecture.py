"""A model's shape, read from its config.json.

transformers' own config classes import torch, which would cost the launcher and the router
seconds and hundreds of megabytes each. Tests compare this reading with theirs.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from hotstage.errors import SetupError

SUPPORTED = "Choose a Llama-family model (LlamaForCausalLM), such as Llama 3 or SmolLM2."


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
    norm_epsilon: float
    tied_head: bool
    rope_frequencies: tuple[float, ...]  # Radians per position, for each pair of dimensions.

    @property
    def kv_numbers(self) -> int:
        """In one token's keys and values, in one layer."""
        return 2 * self.kv_heads * self.head_dim

    def divides_by(self, ranks: int) -> bool:
        return self.kv_heads % ranks == 0 and self.intermediate % ranks == 0

    def share(self, ranks: int) -> Self:
        """What each of so many ranks computes: a narrower model, whose outputs are summed."""
        assert self.divides_by(ranks)
        return replace(
            self,
            heads=self.heads // ranks,
            kv_heads=self.kv_heads // ranks,
            intermediate=self.intermediate // ranks,
        )


def read_architecture(config: dict[str, Any], model: str) -> Architecture:
    unsupported = _unsupported_feature(config)
    if unsupported:
        raise SetupError(f"{model} uses {unsupported}, which Hotstage cannot run. {SUPPORTED}")
    try:
        heads = config["num_attention_heads"]
        head_dim = config.get("head_dim") or config["hidden_size"] // heads
        return Architecture(
            layers=config["num_hidden_layers"],
            hidden=config["hidden_size"],
            intermediate=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=head_dim,
            vocabulary=config["vocab_size"],
            max_positions=config.get("max_position_embeddings", 2048),
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            tied_head=config.get("tie_word_embeddings", False),
            rope_frequencies=_rope_frequencies(_rope_settings(config), head_dim),
        )
    except KeyError as missing:
        raise SetupError(
            f"The config.json of {model} has no {missing}. Save the model again with transformers."
        ) from None


def _unsupported_feature(config: dict[str, Any]) -> str | None:
    names = config.get("architectures") or ["LlamaForCausalLM"]
    if config.get("model_type") != "llama":
        return f"the architecture {config.get('model_type')!r}"
    if "LlamaForCausalLM" not in names:
        return f"the architecture {names[0]!r}"
    if config.get("quantization_config"):
        return "quantized weights"
    if config.get("attention_bias") or config.get("mlp_bias"):
        return "biases in its projections"
    if config.get("hidden_act", "silu") != "silu":
        return f"the activation {config['hidden_act']!r}"
    rope_type = _rope_settings(config)["rope_type"]
    if rope_type not in ("default", "linear", "llama3"):
        return f"the rope scaling {rope_type!r}"
    return None


def _rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """In the spelling of transformers 5, whichever version saved them."""
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    defaults = {
        "rope_theta": config.get("rope_theta", 10_000.0),
        "rope_type": given.get("type", "default"),
    }
    return defaults | given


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
