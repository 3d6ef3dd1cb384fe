"""Reads a checkpoint's tensors one at a time, so that loading never holds two copies."""

import torch
from safetensors import safe_open

from hotstage.engine.checkpoint import Checkpoint
from hotstage.engine.interface import DtypeName
from hotstage.engine.model import Weight


class Weights:
    def __init__(self, checkpoint: Checkpoint, dtype: DtypeName) -> None:
        self.dtype: torch.dtype = getattr(torch, dtype)
        self._paths = {}
        for name in checkpoint.weight_files:
            path = checkpoint.folder / name
            with safe_open(path, framework="pt") as file:
                self._paths.update(dict.fromkeys(file.offset_keys(), path))

    def read(self, weight: Weight) -> torch.Tensor:
        with safe_open(self._paths[weight.name], framework="pt") as file:
            tensor: torch.Tensor = file.get_tensor(weight.name)
        return tensor.to(self.dtype)
