"""Reads a checkpoint's tensors one at a time, so that loading never holds two copies."""

from typing import NamedTuple

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from hotstage.engine.checkpoint import Checkpoint
from hotstage.engine.interface import EngineSettings
from hotstage.engine.model import EMBEDDINGS, HEAD, Weight, all_weights
from hotstage.errors import SetupError

INT8_LARGEST = 127


class Matrix(NamedTuple):
    numbers: Tensor  # [columns, inner]
    scales: Tensor | None  # [columns], float32: what an int8 of 1 stands for.

    def widened(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.numbers.to(dtype)
        return (self.numbers * self.scales[:, None]).to(dtype)


def to_int8(numbers: Tensor) -> Matrix:
    scales = numbers.abs().amax(dim=1).float().clamp(min=1e-30) / INT8_LARGEST
    return Matrix((numbers / scales[:, None]).round_().to(torch.int8), scales)


def random_matrix(
    shape: tuple[int, int], dtype: torch.dtype, device: torch.device, *, is_int8: bool
) -> Matrix:
    """Its product is about as large as its operand. No wider copy of it is ever in memory."""
    spread = shape[1] ** -0.5
    if not is_int8:
        return Matrix(torch.empty(shape, dtype=dtype, device=device).normal_(std=spread), None)
    numbers = torch.empty(shape, dtype=torch.int8, device=device)
    scales = torch.empty(shape[0], device=device).uniform_(1, 3) * (spread / INT8_LARGEST)
    return Matrix(numbers.random_(-INT8_LARGEST, INT8_LARGEST + 1), scales)


class Weights:
    """A checkpoint with no files has random weights, which are the same in every process."""

    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings, rank: int = 0) -> None:
        self.dtype: torch.dtype = getattr(torch, settings.dtype)
        self.are_int8 = settings.quantization == "int8"
        self._device = settings.device
        self._rank = rank
        self._fp8_block = checkpoint.fp8_block
        self._whole = {weight.name: weight for weight in all_weights(checkpoint.architecture)}
        self._paths = {}
        for name in checkpoint.weight_files:
            path = checkpoint.folder / name
            with safe_open(path, framework="pt") as file:
                self._paths.update(dict.fromkeys(file.offset_keys(), path))
        if checkpoint.architecture.tied_head and self._has_a_head_of_its_own():
            raise SetupError(
                f"The config.json of {checkpoint.name} ties its output head to its embeddings, "
                "but they differ. Set tie_word_embeddings to false in that file."
            )

    def read(self, weight: Weight) -> Tensor:
        """Where `weight` is narrower than the model's, this rank's slice of it.

        A slice that runs past the end of the vocabulary is filled up with zeros.
        """
        whole = self._whole[weight.name]
        share = tuple(
            slice(size) if size == full else slice(self._rank * size, (self._rank + 1) * size)
            for size, full in zip(weight.shape, whole.shape, strict=True)
        )
        tensor = self._widened(weight.name) if self._paths else self._random(whole)
        tensor = tensor[: whole.shape[0]][share]  # A file may have rows that no token has.
        padded = torch.zeros(weight.shape, dtype=self.dtype, device=self._device)
        padded[: len(tensor)].copy_(tensor)
        return padded

    def read_matrix(self, side_by_side: tuple[Weight, ...]) -> Matrix:
        numbers = torch.cat([self.read(weight) for weight in side_by_side])
        return to_int8(numbers) if self.are_int8 else Matrix(numbers, scales=None)

    def _has_a_head_of_its_own(self) -> bool:
        """Some checkpoints hold a tied head twice, and fine-tuning may have changed only one."""
        if HEAD not in self._paths:
            return False
        head, embeddings = (self._widened(name).to(self.dtype) for name in (HEAD, EMBEDDINGS))
        return not torch.equal(head, embeddings)

    def _widened(self, name: str) -> Tensor:
        """An FP8 matrix comes with a scale for all of it, for each row, or for each block."""
        tensor = self._stored(name)
        scale_names = {f"{name}_scale", f"{name}_scale_inv"} & self._paths.keys()
        if not scale_names:
            return tensor
        scales = self._stored(scale_names.pop()).float()
        scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
        for axis, size in enumerate(tensor.shape):
            if scales.shape[axis] not in (1, size):
                scales = scales.repeat_interleave(self._fp8_block[axis], axis).narrow(axis, 0, size)
        return tensor.float() * scales

    def _stored(self, name: str) -> Tensor:
        with safe_open(self._paths[name], framework="pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def _random(self, weight: Weight) -> Tensor:
        """Scaled so that every layer's output is about as large as its input."""
        seed = xxhash.xxh32_intdigest(weight.name.encode())
        generator = torch.Generator(self._device).manual_seed(seed)
        noise = torch.randn(weight.shape, generator=generator, device=self._device)
        return 1 + noise / 10 if noise.ndim == 1 else noise.mul_(weight.shape[1] ** -0.5)
