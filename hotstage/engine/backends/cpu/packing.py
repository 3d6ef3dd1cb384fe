"""Packs the weights for the kernels, into a file that all the workers of a host map."""

import contextlib
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from hotstage.engine.backends.cpu.cache import weight_folder
from hotstage.engine.backends.cpu.checksums import CHECKSUM_BYTES, append_checksum, map_if_whole
from hotstage.engine.backends.cpu.program import Layout
from hotstage.engine.backends.cpu.target import LANES, PANEL, STRIPS
from hotstage.engine.backends.cpu.workspace import Floats, Numbers
from hotstage.engine.weights.reader import Weights
from hotstage.errors import SetupError

log = logging.getLogger(__name__)

TIMEOUT_S = 3600  # For another worker that is packing.
KEPT_S = 3600  # After it was last opened. Whoever has it mapped keeps it for longer.


def packed_weights(name: str, layout: Layout, weights: Weights) -> tuple[Floats, Numbers]:
    """The vectors and the matrices. `name` stands for all that decides their bytes."""
    dtype = np.dtype(np.uint16 if weights.dtype is torch.bfloat16 else np.float32)
    dtype = np.dtype(np.int8) if weights.are_int8 else dtype
    vector_bytes = layout.vector_numbers * 4

    def write(file: BinaryIO) -> None:
        def put(at_byte: int, numbers: Tensor) -> None:
            file.seek(at_byte)
            file.write(numbers.contiguous().flatten().view(torch.uint8).numpy().data)

        for group, at in layout.vectors.items():
            put(4 * at, torch.cat([weights.read(weight) for weight in group]).float())
        for group, at in layout.matrices.items():
            numbers, scales = weights.read_matrix(group)
            if group in layout.gated:
                numbers = _gates_beside_ups(numbers)
                scales = None if scales is None else _gates_beside_ups(scales[:, None])
            put(vector_bytes + at * dtype.itemsize, _as_panels(numbers))
            if scales is not None:
                put(4 * layout.scales[group], scales)
        file.truncate(vector_bytes + layout.matrix_numbers * dtype.itemsize)

    try:
        memory = _map(weight_folder() / name, write)
    except OSError as error:
        raise SetupError(
            f"Cannot keep the packed weights in {weight_folder()} ({error}). They take as much "
            "disk as the model: make room, or set XDG_CACHE_HOME to another folder."
        ) from None
    return memory[:vector_bytes].view(np.float32), memory[vector_bytes:].view(dtype)


def _map(path: Path, write: Callable[[BinaryIO], None]) -> Numbers:
    """The check reads the whole file, which the first step would have to page in anyway."""
    memory = map_if_whole(path)  # Outside the lock, so that workers check side by side.
    if memory is None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent.with_suffix(".lock"), timeout=TIMEOUT_S):
            memory = map_if_whole(path)  # Another worker may have packed it meanwhile.
            if memory is None:
                memory = _pack(path, write)
    with contextlib.suppress(FileNotFoundError):
        os.utime(path)
    return memory


def _pack(path: Path, write: Callable[[BinaryIO], None]) -> Numbers:
    if path.exists():
        log.warning("The packed weights in %s are damaged, so they are packed again.", path)
        path.unlink()
    _delete_stale_files(path.parent)
    unfinished = path.with_name("unfinished")
    with unfinished.open("wb") as file:
        write(file)
    append_checksum(unfinished)
    unfinished.rename(path)
    return np.asarray(np.memmap(path, mode="c"))[:-CHECKSUM_BYTES]


def _delete_stale_files(folder: Path) -> None:
    for path in folder.iterdir():
        if path.stat().st_mtime < time.time() - KEPT_S:
            path.unlink()


def _gates_beside_ups(matrix: Tensor) -> Tensor:
    """Reorder [columns, inner], so that each panel has half of its columns from either matrix."""
    both = torch.unflatten(matrix, 0, (2, -1))
    both = torch.nn.functional.pad(both, (0, 0, 0, -both.shape[1] % (PANEL // 2)))
    return torch.unflatten(both, 1, (-1, PANEL // 2)).transpose(0, 1).flatten(0, 2)


def _as_panels(matrix: Tensor) -> Tensor:
    """From [columns, inner] to [panels, inner / 2, STRIPS], and then a strip's two terms."""
    columns, inner = matrix.shape
    matrix = torch.nn.functional.pad(matrix, (0, inner % 2, 0, -columns % PANEL))
    pairs = matrix.reshape(-1, STRIPS, LANES, matrix.shape[1] // 2, 2).permute(0, 3, 1, 2, 4)
    return pairs if matrix.dtype is torch.bfloat16 else pairs.transpose(3, 4)
