"""A stand-in model whose next token is a hash of all its KV.

A block that is misplaced, reused too soon or copied too early therefore changes the answer.
"""

from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
import xxhash

from hotstage.engine.batch import flatten
from hotstage.kv_cache.block_pool import BLOCK_TOKENS
from hotstage.kv_transfer.layout import KVLayout, KVMemory
from hotstage.kv_transfer.shm import SharedKV
from hotstage.step import Sample, Step

VOCABULARY = 1000
LAYOUT = KVLayout(layers=4, block_bytes=BLOCK_TOKENS * 8, contents="toy")


def next_token(token_ids: list[int]) -> int:
    """What the toy model says after these tokens, worked out with no pool."""
    return _hash(np.array([token_ids] * LAYOUT.layers, np.int64))


class ToyEngine:
    exact = True
    fingerprint = "toy"

    def __init__(self, kv_blocks: int) -> None:
        memory = SharedKV.create(LAYOUT, kv_blocks)
        self.kv: KVMemory = memory
        self._slots = memory.data.view(np.int64)  # [layers, blocks, block_tokens]: token ids
        self._samples: list[Sample] = []

    def submit(self, step: Step, on_layers: Callable[[int], None]) -> Future[list[Sample]]:
        batch = flatten(step.spans, self._samples)
        entries, slots = np.divmod(batch.positions, BLOCK_TOKENS)
        self._slots[:, batch.tables[batch.table_starts + entries], slots] = batch.token_ids
        if step.layers_per_report:
            for layers in range(1, LAYOUT.layers + 1):
                on_layers(layers)

        self._samples = []
        for row in batch.sampled_rows:
            table = batch.tables[batch.table_starts[row] :][: entries[row] + 1]
            context = self._slots[:, table].reshape(LAYOUT.layers, -1)
            self._samples.append(Sample(self.choose(context[:, : batch.positions[row] + 1])))
        done: Future[list[Sample]] = Future()
        done.set_result(self._samples)
        return done

    def choose(self, context: np.ndarray) -> int:
        """The next token. `context` is [layers, tokens]."""
        return _hash(context)


class ToyText:
    """Each token is its number and a space."""

    def __init__(self, stop_at: int | None = None) -> None:
        self.stopped = False
        self._stop_at = stop_at

    def push(self, token_id: int) -> str:
        self.stopped = token_id == self._stop_at
        return "" if self.stopped else f"{token_id} "

    def flush(self) -> str:
        return ""


def _hash(kv: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(kv.tobytes()) % VOCABULARY
