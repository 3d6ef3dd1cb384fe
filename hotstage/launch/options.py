"""The flags of `hotstage serve`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from hotstage.engine.interface import DtypeName
from hotstage.policy.types import Placement

DeviceChoice = Literal["auto", "cpu", "cuda"]
DtypeChoice = Literal["auto", DtypeName]


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    model: str | None = None
    config: Path | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int = 9000
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allow_anonymous: bool = False
    api_key: str | None = field(default=None, repr=False)  # From the environment.
    prefill: int = 1
    decode: int = 1
    placement: Placement = "adaptive"
    device: DeviceChoice = "auto"
    dtype: DtypeChoice = "auto"
