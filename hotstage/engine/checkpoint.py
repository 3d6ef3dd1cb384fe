"""A model's folder: what is in it, and whether it is whole."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open

from hotstage.engine.architecture import Architecture, read_architecture
from hotstage.engine.model import all_weights
from hotstage.errors import SetupError

SHARD_INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    name: str  # As the user gave it.
    folder: Path
    architecture: Architecture
    eos_ids: tuple[int, ...]
    weight_files: tuple[str, ...]

    def identity(self) -> str:
        """Tells this model's KV from another's, by its shape and a sample of its weights."""
        digest = xxhash.xxh3_64(repr(self.architecture).encode())
        for name in self.weight_files:
            with (self.folder / name).open("rb") as file:
                size = file.seek(0, 2)
                for offset in range(0, size, size // 256 + 1):
                    file.seek(offset)
                    digest.update(file.read(4096))
        return digest.hexdigest()


def open_checkpoint(folder: Path, name: str) -> Checkpoint:
    """Read a model's description. The weights need not be there yet."""
    if not (folder / "config.json").is_file():
        raise SetupError(f"{name} has no config.json. Give a model in the Hugging Face format.")
    config = _read_json(folder / "config.json")
    architecture = read_architecture(config, name)
    generation = _read_json(folder / "generation_config.json")
    shards = _read_json(folder / SHARD_INDEX).get("weight_map", {})
    return Checkpoint(
        name=name,
        folder=folder,
        architecture=architecture,
        eos_ids=tuple(sorted(_eos_ids(config) | _eos_ids(generation))),
        weight_files=tuple(sorted(set(shards.values()))) or (SINGLE_FILE,),
    )


def check_weights(checkpoint: Checkpoint) -> None:
    """Check, from the files' headers, that every weight is there and has the right shape."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name in checkpoint.weight_files:
        try:
            with safe_open(checkpoint.folder / name, framework="numpy") as file:
                for key in file.offset_keys():
                    shapes[key] = tuple(file.get_slice(key).get_shape())
        except (OSError, SafetensorError) as error:
            raise SetupError(
                f"Cannot read {name} of {checkpoint.name} ({error}). Hotstage needs weights in "
                "safetensors: download them again, or save them with transformers."
            ) from None
    for weight in all_weights(checkpoint.architecture):
        if shapes.get(weight.name) != weight.shape:
            raise SetupError(
                f"{checkpoint.name} lacks the weight {weight.name} of shape {weight.shape} that "
                "its config.json calls for. Check that both come from the same model."
            )


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise SetupError(f"Cannot read {path} ({error}). Mend it or download it again.") from None


def _eos_ids(config: dict[str, Any]) -> set[int]:
    ids = config.get("eos_token_id")
    return {ids} if isinstance(ids, int) else set(ids or ())
