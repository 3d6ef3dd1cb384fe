"""A step's indices, packed so that one copy takes them to the device.

They always go to the same buffer, at places that depend only on the number of rows. So a graph
that was captured for that many rows finds them.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotstage.engine.backends.cuda.kernels.attention import Schedule
from hotstage.engine.backends.cuda.tasks import MAX_PARTS, TASK_FIELDS, plan_tasks
from hotstage.engine.batch import Batch
from hotstage.kv_cache.block_pool import BLOCK_TOKENS, blocks_for
from hotstage.step import MAX_STEP_SAMPLES, MAX_STEP_TOKENS

ALIGNMENT = 4  # Numbers. Triton compiles a kernel again for a pointer that is aligned otherwise.


@dataclass(frozen=True, slots=True, kw_only=True)
class Inputs:
    token_ids: Tensor
    blocks: Tensor  # The block of each row's own token; -1 for padding.
    sampled_rows: Tensor
    schedule: Schedule


class InputBuffer:
    def __init__(self, group: int, window: int, max_context: int, device: torch.device) -> None:
        self._group = group
        self._window = window
        self._processors = 1
        if device.type == "cuda":
            self._processors = torch.cuda.get_device_properties(device).multi_processor_count
        most = _starts(MAX_STEP_TOKENS)["tables"] + MAX_STEP_SAMPLES * blocks_for(max_context)
        self._buffer = torch.zeros(most, dtype=torch.int32, device=device)

    def load(self, batch: Batch, rows: int) -> Inputs:
        """Pads the batch to so many rows. It does not wait for the copy."""
        tasks = plan_tasks(batch, self._group, self._window)
        blocks = np.full(rows, -1)
        entries = batch.table_starts + batch.positions // BLOCK_TOKENS
        blocks[: len(entries)] = batch.tables[entries]
        fields = {
            "count": np.array([len(tasks.table)]),
            "token_ids": batch.token_ids,
            "positions": batch.positions,
            "blocks": blocks,
            "sampled_rows": batch.sampled_rows,
            "first_parts": tasks.first_parts,
            "part_counts": tasks.part_counts,
            "tasks": tasks.table.ravel(),
            "tables": batch.tables,
        }
        starts = _starts(rows)
        packed = np.zeros(starts["tables"] + len(batch.tables), np.int32)
        for name, values in fields.items():
            packed[starts[name] :][: len(values)] = values
        self._buffer[: len(packed)].copy_(pinned(packed, self._buffer.device), non_blocking=True)

        views = {name: self._buffer[start:] for name, start in starts.items()}
        return Inputs(
            token_ids=views.pop("token_ids")[:rows],
            blocks=views.pop("blocks"),
            sampled_rows=views.pop("sampled_rows")[: len(batch.sampled_rows)],
            schedule=Schedule(**views, window=self._window, programs=self._programs(rows)),
        )

    def _programs(self, rows: int) -> int:
        """Many programs even out uneven tasks, but each that finds none wastes a launch."""
        return self._processors * min(max(rows // 2, 2), 16)


def pinned(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """A copy that can go to the device without the host waiting. torch keeps it until it has."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def _starts(rows: int) -> dict[str, int]:
    padded = -(-rows // ALIGNMENT) * ALIGNMENT
    by_row = ["token_ids", "positions", "blocks", "sampled_rows", "first_parts", "part_counts"]
    starts = {name: ALIGNMENT + index * padded for index, name in enumerate([*by_row, "tasks"])}
    return starts | {"count": 0, "tables": starts["tasks"] + (padded + MAX_PARTS) * TASK_FIELDS}
