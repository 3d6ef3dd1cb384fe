"""All that a cluster's processes are told. The launcher works it out once."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hotstage.engine.checkpoint import Checkpoint
from hotstage.engine.interface import Engine, EngineSettings
from hotstage.policy.types import Placement, Policy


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
class ClusterSettings:
    policy: Policy
    policy_file: WatchedFile | None
    request_log: Path | None = None
    checkpoint: Checkpoint
    served_name: str
    max_context: int
    placement: Placement
    pools: dict[str, Pool]  # By role. A role with no workers is left out.
    host: str
    port: int
    grpc_port: int
    load_engine: Callable[[Checkpoint, EngineSettings], Engine]
