"""All that a cluster's processes are told. The launcher works it out once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from hotstage.engine.checkpoint import Checkpoint
from hotstage.engine.interface import Engine, EngineSettings
from hotstage.policy.access import Access
from hotstage.policy.types import Placement, Policy

Pooling = Literal["mean", "cls", "lasttoken"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Pool:
    """The workers of one role."""

    workers: int
    gpus_each: float  # For each rank of each worker.
    engine: EngineSettings

    @property
    def cores(self) -> int:
        return self.workers * self.engine.ranks * self.engine.threads


@dataclass(frozen=True, slots=True, kw_only=True)
class WatchedFile:
    path: Path
    policy: Policy  # As it read at start-up, before flags overrode any of it.


@dataclass(frozen=True, slots=True, kw_only=True)
class Embedding:
    """The embedding model, as its sentence-transformers files describe it."""

    folder: Path
    served_name: str
    max_tokens: int
    truncate: bool
    vocabulary: int
    dimensions: int
    lower_case: bool
    pooling: Pooling
    normalize: bool
    threads: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Tls:
    """Two PEM files."""

    certificate: Path
    key: Path


@dataclass(frozen=True, slots=True, kw_only=True)
class ClusterSettings:
    policy: Policy
    policy_file: WatchedFile | None
    request_log: Path | None = None
    store_folder: Path | None = None  # With none, the store lasts only as long as the router.
    embedding: Embedding | None = None
    checkpoint: Checkpoint
    served_name: str
    max_context: int
    placement: Placement
    pools: dict[str, Pool]  # By role. A role with no workers is left out.
    host: str
    port: int
    grpc_port: int
    tls: Tls | None = None
    access: Access = field(default_factory=Access)
    load_engine: Callable[[Checkpoint, EngineSettings], Engine]

    @property
    def served_names(self) -> list[str]:
        return [self.served_name, *([self.embedding.served_name] if self.embedding else [])]
