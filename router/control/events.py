"""What happens to the router's core, and what it asks for in return."""

from dataclasses import dataclass

from hotstage.config.policy.types import Policy
from hotstage.protos.worker_pb2 import Command, Identity, Report, Token
from hotstage.router.errors import ApiError
from hotstage.router.scheduling.outcome import Outcome
from hotstage.router.scheduling.request import Request


@dataclass(frozen=True, slots=True)
class Submitted:
    request: Request


@dataclass(frozen=True, slots=True)
class Abandoned:
    """The caller has gone."""

    request_id: str


@dataclass(frozen=True, slots=True)
class WorkerStarting:
    """A worker is loading its model. It will report its whole identity next, or be lost."""

    identity: Identity


@dataclass(frozen=True, slots=True)
class Reported:
    """A worker's first report has its identity."""

    worker_id: str
    report: Report


@dataclass(frozen=True, slots=True)
class WorkerLost:
    worker_id: str


@dataclass(frozen=True, slots=True)
class PolicyEdited:
    policy: Policy


@dataclass(frozen=True, slots=True)
class Drained:
    """The operator has asked for this worker to drain, or no longer."""

    worker_id: str
    is_draining: bool


@dataclass(frozen=True, slots=True)
class Paused:
    classes: frozenset[str]  # All that are.


@dataclass(frozen=True, slots=True)
class Ticked:
    """About a second has passed."""


@dataclass(frozen=True, slots=True)
class Send:
    worker_id: str
    command: Command


@dataclass(slots=True)
class Output:
    """One token for the caller. The last has a finish reason."""

    request_id: str
    token: Token
    text: str
    finish_reason: str
    index: int = 0  # Of its choice.


@dataclass(frozen=True, slots=True)
class Failed:
    request_id: str
    error: ApiError


@dataclass(frozen=True, slots=True)
class Ended:
    """Once for every request, whatever became of it."""

    outcome: Outcome


@dataclass(frozen=True, slots=True)
class Warn:
    """Something for the operator's log."""

    message: str


Event = (
    Submitted
    | Abandoned
    | WorkerStarting
    | Reported
    | WorkerLost
    | PolicyEdited
    | Drained
    | Paused
    | Ticked
)
Action = Send | Output | Failed | Ended | Warn
