"""What happens to a worker's core, and what it asks for in return."""

from dataclasses import dataclass

from hotstage.core.step import Sample, Step
from hotstage.kv_transfer.handoff import HandoffAction, HandoffEvent
from hotstage.protos.worker_pb2 import Command, Report


@dataclass(frozen=True, slots=True)
class RouterJoined:
    router: int


@dataclass(frozen=True, slots=True)
class RouterLeft:
    router: int


@dataclass(frozen=True, slots=True)
class Commanded:
    router: int
    command: Command


@dataclass(frozen=True, slots=True)
class LayersStored:
    """The oldest step in flight has stored the KV of this many layers."""

    layers: int


@dataclass(frozen=True, slots=True)
class StepDone:
    """The oldest step in flight is done."""

    samples: list[Sample]


@dataclass(frozen=True, slots=True)
class Woken:
    pass


@dataclass(frozen=True, slots=True)
class Submit:
    step: Step


@dataclass(frozen=True, slots=True)
class Tell:
    router: int
    report: Report


@dataclass(frozen=True, slots=True)
class WakeAt:
    time: float


Event = RouterJoined | RouterLeft | Commanded | LayersStored | StepDone | Woken | HandoffEvent
Action = Submit | Tell | WakeAt | HandoffAction
