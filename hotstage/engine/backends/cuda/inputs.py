"""A step's indices, packed so that one copy takes them to the device.

They always go to the same buffer, at places that depend only on the number of rows. So a graph
that was captured for that many rows finds them.
"""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotstage.engine.backends.cuda.kernels.attention import AttentionPlan
from hotstage.engine.backends.cuda.tasks import MAX_PARTS, TASK_FIELDS, plan_tasks
from hotstage.engine.batch import Batch, Indices
from hotstage.kv_cache.spec import BLOCK_TOKENS, blocks_for
from hotstage.models.spec import Attention
from hotstage.step import MAX_STEP_SAMPLES, MAX_STEP_TOKENS

ALIGNMENT = 4  # Elements. Triton compiles a kernel again for a pointer that is aligned otherwise.


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceBatch:
    """A `Batch` on the device, padded to a graph's number of rows."""

    token_ids: Tensor
    positions: Tensor
    sampled_rows: Tensor
    blocks: list[Tensor]  # For each cache group, the block of each row's token; -1 for padding.
    plans: dict[int | None, AttentionPlan]  # For each window that some layer has.


class InputBuffer:
    """The one buffer on the device that each batch is copied into."""

    def __init__(
        self, attentions: list[Attention], groups: int, max_context: int, device: torch.device
    ) -> None:
        self._queries_per_kv = attentions[0].head_shape.queries_per_kv
        self._windows = {one.window: one.window or max_context for one in attentions}
        self._groups = groups
        self._processors = 1
        if device.type == "cuda":
            self._processors = torch.cuda.get_device_properties(device).multi_processor_count
        table_entries = groups * MAX_STEP_SAMPLES * blocks_for(max_context)
        size = self._starts(MAX_STEP_TOKENS)["tables"] + table_entries
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)

    def load(self, batch: Batch, rows: int) -> DeviceBatch:
        """Pads the batch to so many rows, and starts to copy it to the device."""
        starts, fields = self._starts(rows), self._fields(batch, rows)
        packed = np.zeros(starts["tables"] + len(fields["tables"]), np.int32)
        for name, values in fields.items():
            packed[starts[name] :][: len(values)] = values
        self._buffer[: len(packed)].copy_(pinned(packed, self._buffer.device), non_blocking=True)

        views = {name: self._buffer[start:] for name, start in starts.items()}
        plans = {
            key: AttentionPlan(
                count=views[f"count {key}"],
                tasks=views[f"tasks {key}"],
                first_parts=views[f"first_parts {key}"],
                part_counts=views[f"part_counts {key}"],
                positions=views["positions"],
                tables=views["tables"],
                table_entries=views["table_entries"],
                window=window,
                # Many programs even out uneven tasks, but each that finds none wastes a launch.
                programs=self._processors * min(max(rows // 2, 2), 16),
            )
            for key, window in self._windows.items()
        }
        return DeviceBatch(
            token_ids=views["token_ids"][:rows],
            positions=views["positions"],
            sampled_rows=views["sampled_rows"][: len(batch.sampled_rows)],
            blocks=[views[f"blocks {group}"] for group in range(self._groups)],
            plans=plans,
        )

    def _fields(self, batch: Batch, rows: int) -> dict[str, Indices]:
        tables = batch.tables[: self._groups]
        fields = {
            "token_ids": batch.token_ids,
            "positions": batch.positions,
            "sampled_rows": batch.sampled_rows,
            "table_entries": np.array([tables.shape[1]]),
            "tables": tables.ravel(),
        }
        entries = batch.table_starts + batch.positions // BLOCK_TOKENS
        for group, table in enumerate(tables):
            fields[f"blocks {group}"] = blocks = np.full(rows, -1)
            blocks[: len(entries)] = table[entries]
        for key, window in self._windows.items():
            tasks = plan_tasks(batch, self._queries_per_kv, window)
            fields[f"count {key}"] = np.array([len(tasks.table)])
            fields[f"tasks {key}"] = tasks.table.ravel()
            fields[f"first_parts {key}"] = tasks.first_parts
            fields[f"part_counts {key}"] = tasks.part_counts
        return fields

    def _starts(self, rows: int) -> dict[str, int]:
        """Where each field starts. The tables come last, since only their size is not fixed."""
        padded = -(-rows // ALIGNMENT) * ALIGNMENT
        blocks = [f"blocks {group}" for group in range(self._groups)]
        sizes = dict.fromkeys(["token_ids", "positions", "sampled_rows", *blocks], padded)
        sizes["table_entries"] = ALIGNMENT
        for key in self._windows:
            sizes[f"count {key}"] = ALIGNMENT
            sizes[f"tasks {key}"] = (padded + MAX_PARTS) * TASK_FIELDS
            sizes[f"first_parts {key}"] = sizes[f"part_counts {key}"] = padded
        return dict(zip([*sizes, "tables"], accumulate(sizes.values(), initial=0), strict=True))


def pinned(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """A copy that can go to the device without the host waiting. torch keeps it until it has."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor
