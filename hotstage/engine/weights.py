"""Reads a checkpoint's tensors one at a time, so that loading never holds two copies."""

import torch
import xxhash
from safetensors import safe_open

from hotstage.engine.checkpoint import Checkpoint
from hotstage.engine.interface import EngineSettings
from hotstage.engine.model import Weight, all_weights


class Weights:
    """A checkpoint with no files has random weights, which are the same in every process."""

    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings, rank: int = 0) -> None:
        self.dtype: torch.dtype = getattr(torch, settings.dtype)
        self._device = settings.device
        self._rank = rank
        self._whole = {weight.name: weight for weight in all_weights(checkpoint.architecture)}
        self._paths = {}
        for name in checkpoint.weight_files:
            path = checkpoint.folder / name
            with safe_open(path, framework="pt") as file:
                self._paths.update(dict.fromkeys(file.offset_keys(), path))

    def read(self, weight: Weight) -> torch.Tensor:
        """Where `weight` is narrower than the checkpoint's, this rank's slice of it."""
        whole = self._whole[weight.name]
        share = tuple(
            slice(None) if size == full else slice(self._rank * size, (self._rank + 1) * size)
            for size, full in zip(weight.shape, whole.shape, strict=True)
        )
        if self._paths:
            with safe_open(self._paths[weight.name], framework="pt") as file:
                tensor: torch.Tensor = file.get_slice(weight.name)[share]
        else:
            tensor = self._random(whole)[share]
        return tensor.to(self._device, self.dtype).contiguous()

    def _random(self, weight: Weight) -> torch.Tensor:
        """Scaled so that every layer's output is about as large as its input."""
        seed = xxhash.xxh32_intdigest(weight.name.encode())
        generator = torch.Generator(self._device).manual_seed(seed)
        noise = torch.randn(weight.shape, generator=generator, device=self._device)
        return 1 + noise / 10 if noise.ndim == 1 else noise.mul_(weight.shape[1] ** -0.5)
