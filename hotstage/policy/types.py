"""A policy after loading: checked, and with every default filled in."""

from dataclasses import dataclass, field
from typing import Literal

from hotstage.engine.interface import BackendName

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INTERACTIVE = "interactive"
BATCH = "batch"
PREFILL = "prefill"
DECODE = "decode"

Placement = Literal["split", "colocated"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Batching:
    max_batch_size: int = 64
    max_batch_tokens: int = 256  # Computed in one step: one for a decode, many for a prompt.
    max_wait_s: float = 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Model:
    id: str = DEFAULT_MODEL
    revision: str | None = None
    served_name: str | None = None
    max_context: int | None = None
    chat_template: str | None = None  # Jinja source.


@dataclass(frozen=True, slots=True, kw_only=True)
class Workers:
    backend: BackendName | None = None
    kv_tokens: int | None = None


def built_in_classes() -> dict[str, Batching]:
    return {INTERACTIVE: Batching(), BATCH: Batching(max_batch_size=128, max_wait_s=0.05)}


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    model: Model = Model()
    classes: dict[str, Batching] = field(default_factory=built_in_classes)  # Most urgent first.
    workers: Workers = Workers()
