"""A model's identity, which tells it from any other, however slightly that was fine-tuned.

Stored batches hold it, so it must be the same on every host and in every release.
"""

import json
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import xxhash

from hotstage.engine.weights.hashes import digests_of
from hotstage.models.checkpoint import Checkpoint


def identity_of(checkpoint: Checkpoint) -> str:
    """A hash of the model's arithmetic and of every byte of its weights, as they are now."""
    # The last bit of a float64 power depends on the processor.
    frequencies = np.array(checkpoint.architecture.rope_frequencies, np.float32).tolist()
    shape = astuple(replace(checkpoint.architecture, rope_frequencies=tuple(frequencies)))
    facts = [shape, checkpoint.fp8_block, digests_of(checkpoint.weight_paths)]
    return xxhash.xxh3_64_hexdigest(json.dumps(facts).encode())


def identity_of_folder(folder: Path) -> str:
    """For a model that transformers runs: a hash of its config and its weights."""
    paths = [folder / "config.json", *sorted(folder.glob("model*.safetensors"))]
    return xxhash.xxh3_64_hexdigest("".join(digests_of(paths)).encode())


def pinned(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint, tied to the weights now in its folder unless it is tied to some already."""
    if checkpoint.pinned_identity:
        return checkpoint
    return replace(checkpoint, pinned_identity=identity_of(checkpoint))
