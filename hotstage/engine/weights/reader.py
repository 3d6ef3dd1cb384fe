"""Reads a checkpoint's tensors one at a time, so that loading never holds two copies."""

import math
from typing import NamedTuple

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from hotstage.engine.interface import EngineSettings
from hotstage.engine.weights.hashes import stamp_of
from hotstage.engine.weights.identity import identity_of
from hotstage.errors import SetupError
from hotstage.models.checkpoint import SCALE_SUFFIXES, Checkpoint
from hotstage.models.spec import EMBEDDINGS, HEAD, Weight, all_weights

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
        self._checkpoint = checkpoint
        self._stamps = list(map(stamp_of, checkpoint.weight_paths))
        self.identity = checkpoint.pinned_identity or identity_of(checkpoint)
        if checkpoint.pinned_identity:
            self._check_identity()
        self._whole = {weight.name: weight for weight in all_weights(checkpoint.architecture)}
        self._paths = {}
        for path in checkpoint.weight_paths:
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
        if self._paths:
            self._check_unchanged()
            self._check_finite(weight.name, padded)
        return padded

    def read_matrix(self, side_by_side: tuple[Weight, ...]) -> Matrix:
        numbers = torch.cat([self.read(weight) for weight in side_by_side])
        return to_int8(numbers) if self.are_int8 else Matrix(numbers, scales=None)

    def _check_identity(self) -> None:
        found = identity_of(self._checkpoint)
        if found != self.identity:
            raise SetupError(
                f"The weights in {self._checkpoint.folder} are {found}, not the {self.identity} "
                f"that {self._checkpoint.name} was started with, so this worker does not serve "
                "them. Put the earlier files back, or restart the cluster to serve the new ones."
            )

    def _check_unchanged(self) -> None:
        """Files that are replaced during the load would leave a mixture of two models."""
        stamps = list(map(stamp_of, self._checkpoint.weight_paths))
        if stamps != self._stamps:
            self._check_identity()
            self._stamps = stamps

    def _check_finite(self, name: str, tensor: Tensor) -> None:
        """A NaN anywhere makes both extremes NaN, and finding them takes no memory."""
        if not all(math.isfinite(extreme.item()) for extreme in tensor.aminmax()):
            raise SetupError(
                f"The weight {name} of {self._checkpoint.name} holds NaN or infinity. Download "
                "the model again; if it was trained here, use a checkpoint from before it diverged."
            )

    def _has_a_head_of_its_own(self) -> bool:
        """Some checkpoints hold a tied head twice, and fine-tuning may have changed only one."""
        if HEAD not in self._paths:
            return False
        head, embeddings = (self._widened(name).to(self.dtype) for name in (HEAD, EMBEDDINGS))
        self._check_finite(EMBEDDINGS, embeddings)
        self._check_finite(HEAD, head)
        return not torch.equal(head, embeddings)

    def _widened(self, name: str) -> Tensor:
        """An FP8 matrix comes with a scale for all of it, for each row, or for each block."""
        tensor = self._stored(name)
        scale_names = {name + suffix for suffix in SCALE_SUFFIXES} & self._paths.keys()
        if not scale_names:
            return tensor
        scales = self._stored(scale_names.pop()).float()
        scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
        for axis, size in enumerate(tensor.shape):
            if scales.shape[axis] not in (1, size):
                block = self._checkpoint.fp8_block[axis]
                scales = scales.repeat_interleave(block, axis).narrow(axis, 0, size)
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
