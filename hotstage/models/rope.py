"""Rotary position embeddings: their settings in a config.json, and their table of angles."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotstage.models.unsupported import UnsupportedError

ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: tuple[float, ...]  # Radians per position, for each pair of a head's dimensions.

    def table(self, positions: int) -> NDArray[np.float32]:
        """[positions, head_dim]: the cosine of each pair's angle, then its sine."""
        frequencies = np.array(self.frequencies, dtype=np.float32)
        # The angles are rounded to float32 because they were when the model was trained.
        angles = np.outer(np.arange(positions, dtype=np.float32), frequencies).astype(np.float64)
        return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def read_rope(config: dict[str, Any], head_dim: int) -> Rope:
    rope = _settings(config)
    if any(isinstance(value, dict) for value in rope.values()):
        raise UnsupportedError("rope settings for each type of layer")
    if rope["rope_type"] not in ("default", "linear", "llama3"):
        raise UnsupportedError(f"the rope scaling {rope['rope_type']!r}")
    if rope["partial_rotary_factor"] not in (None, 1):
        raise UnsupportedError("rope on a part of each head (partial_rotary_factor)")

    frequencies = rope["rope_theta"] ** (-np.arange(0, head_dim, 2) / head_dim)
    if rope["rope_type"] == "linear":
        frequencies /= rope["factor"]
    elif rope["rope_type"] == "llama3":
        # Pairs that turn often within the original context keep their speed. Those that
        # hardly turn are slowed by the whole factor, and those in between are blended.
        turns = frequencies * rope[ORIGINAL] / math.tau
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0.0, 1.0])
        frequencies *= kept + (1 - kept) / rope["factor"]
    return Rope(tuple(frequencies.tolist()))


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """The rope settings in the spelling of transformers 5, and with its order of precedence."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    defaults = {
        "rope_theta": config.get("rope_theta", 10_000.0),
        "rope_type": given.get("type", "default"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        ORIGINAL: config["max_position_embeddings"],
    }
    overrides = {ORIGINAL: config[ORIGINAL]} if ORIGINAL in config else {}
    return defaults | given | overrides
