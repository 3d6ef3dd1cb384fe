"""A model's identity, which tells it from any other, however slightly that was fine-tuned.

Stored batches hold it, so it must be the same on every host and in every release.
"""

from dataclasses import replace
from pathlib import Path

import xxhash

from hotstage.engine.weights.hashes import digests_of
from hotstage.models.checkpoint import TOKENIZER, Checkpoint


def identity_of(checkpoint: Checkpoint) -> str:
    """A hash of every byte of the model's config, tokenizer and weights, as they are now."""
    if not checkpoint.weight_files:
        return "random"
    small_files = (checkpoint.folder / name for name in ("config.json", TOKENIZER))
    return _hash_of([*filter(Path.is_file, small_files), *checkpoint.weight_paths])


def identity_of_folder(folder: Path) -> str:
    """The identity of a model that transformers runs: its configs, tokenizer and weights."""
    patterns = ("config.json", "*/config.json", "modules.json", TOKENIZER, "model*.safetensors")
    return _hash_of([path for pattern in patterns for path in sorted(folder.glob(pattern))])


def pinned(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with its identity fixed as that of its files now, unless it is already."""
    if checkpoint.pinned_identity:
        return checkpoint
    return replace(checkpoint, pinned_identity=identity_of(checkpoint))


def _hash_of(paths: list[Path]) -> str:
    return xxhash.xxh3_64_hexdigest("".join(digests_of(paths)).encode())
