"""What a worker needs from an engine, and what the model engine needs from a back end."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from hotstage.engine.batch import Batch
from hotstage.kv_cache.spec import CacheSpec, cache_spec
from hotstage.kv_transfer.layout import KVMemory
from hotstage.models.architecture import Architecture
from hotstage.models.checkpoint import Checkpoint
from hotstage.step import Sample, Step

BackendName = Literal["cpu", "cuda", "reference"]
DtypeName = Literal["float32", "bfloat16"]
MatmulName = Literal["exact", "cublas"]
Quantization = Literal["none", "int8"]

DTYPE_BYTES: dict[DtypeName, int] = {"float32": 4, "bfloat16": 2}


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineSettings:
    backend: BackendName
    device: str
    dtype: DtypeName
    threads: int
    kv_blocks: int
    max_context: int
    ranks: int = 1  # Processes that share each layer between them: the tensor-parallel degree.
    rendezvous: str = ""  # A private folder where one worker's ranks find each other.
    products: MatmulName = "exact"
    quantization: Quantization = "none"  # Of the matrices.
    draft: Checkpoint | None = None
    frees_windows: bool = False  # Otherwise windowed layers keep all their KV, as full ones do.

    def cache_spec(self, model: Architecture) -> CacheSpec:
        return cache_spec(model, DTYPE_BYTES[self.dtype], frees_windows=self.frees_windows)

    @property
    def number_format(self) -> str:
        return self.dtype if self.quantization == "none" else f"{self.dtype} with int8 weights"


class Engine(Protocol):
    kv: KVMemory
    exact: bool  # Whether a sequence's results are independent of what it is batched with.
    fingerprint: str

    def submit(self, step: Step, on_layers: Callable[[int], None]) -> Future[list[Sample]]:
        """Queue a step behind those already submitted.

        Its result has a sample for each span that asked for one. `on_layers` is called, from
        any thread, with the number of layers whose KV is stored, as often as the step asks.
        """


class Backend(Protocol):
    kv: KVMemory
    exact: bool
    fingerprint: str
    ranks: int

    def begin(self, batch: Batch) -> None:
        """Make this the batch that `run` works on."""

    def run(self, ops: range) -> None:
        """Run a range of the model's operations. The KV that they store is readable after."""

    def logits(self) -> NDArray[np.float32]:
        """[sampled rows, vocabulary], valid from the last operation until the next `begin`."""
