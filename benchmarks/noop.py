"""An engine that computes nothing, so that all the time and CPU left are serving's own.

Its KV has the real model's size, so hand-offs copy and check as many bytes as ever.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from hotstage.engine.interface import DTYPE_BYTES, EngineSettings
from hotstage.kv_cache.block_pool import BLOCK_TOKENS
from hotstage.kv_transfer.layout import KVLayout, KVMemory
from hotstage.kv_transfer.shm import SharedKV
from hotstage.models.checkpoint import Checkpoint
from hotstage.step import Sample, Step
from hotstage.tools.sim.scripted import FIRST_WORD, WORDS

STEP_S = 0.02


class NoopEngine:
    exact = True
    fingerprint = "no-op"

    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings) -> None:
        shape = checkpoint.architecture
        token_bytes = shape.kv_numbers * DTYPE_BYTES[settings.dtype]
        layout = KVLayout(
            layers=shape.layers, block_bytes=BLOCK_TOKENS * token_bytes, contents="no-op"
        )
        self.kv: KVMemory = SharedKV.create(layout, settings.kv_blocks)
        self._thread = ThreadPoolExecutor(max_workers=1)

    def submit(self, step: Step, on_layers: Callable[[int], None]) -> Future[list[Sample]]:
        return self._thread.submit(_run, step)


def _run(step: Step) -> list[Sample]:
    time.sleep(STEP_S)
    samples: list[Sample] = []
    for span in step.spans:
        samples += map(Sample, span.scored_ids)
        if span.sampling is not None:
            samples.append(Sample(FIRST_WORD + span.start % WORDS))
    return samples
