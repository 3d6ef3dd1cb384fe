"""One attempt at a request, as the worker that runs it sees it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol, Self

from hotstage.core.blocks import BLOCK_TOKENS, blocks_for
from hotstage.core.steering import Steering
from hotstage.core.step import Sample
from hotstage.core.step_time import StepCosts
from hotstage.core.ticket import Standing, Ticket
from hotstage.protos.worker_pb2 import Offer, Run


class _AboutAnAttempt(Protocol):
    request_id: str
    attempt: int


class Key(NamedTuple):
    request_id: str
    attempt: int

    @classmethod
    def of(cls, message: _AboutAnAttempt) -> Self:
        return cls(message.request_id, message.attempt)


class Stage(Enum):
    WAITING = auto()  # For a place in its lane, or for blocks. It holds neither.
    PULLING = auto()  # Its KV is being copied from another worker.
    PULLED = auto()  # The copy is whole, but the router has yet to send the next token.
    RUNNING = auto()
    ENDED = auto()


@dataclass(eq=False)
class Stem:
    """The start of a prompt, whose blocks the choices that continue it hold together.

    The oldest member computes it while the others wait. If that one leaves, the next goes on.
    """

    tokens: int
    computed: int = 0
    members: "list[Sequence]" = field(default_factory=list)  # Those that are admitted.

    @property
    def blocks(self) -> list[int]:
        return self.members[0].blocks[: blocks_for(self.tokens)] if self.members else []

    def join(self, sequence: "Sequence") -> None:
        if self.members:
            sequence.computed = self.tokens
        self.members.append(sequence)

    def leave(self, sequence: "Sequence") -> None:
        self.members.remove(sequence)
        if not self.members:
            self.computed = 0
        elif self.computed < self.tokens:
            self.members[0].computed = self.computed

    def holds_up(self, sequence: "Sequence") -> bool:
        return self.computed < self.tokens and sequence is not self.members[0]


class Sequence:
    def __init__(self, run: Run, router: int, now: float) -> None:
        self.key = Key.of(run)
        self.router = router
        self.arrived_at = now
        self.traffic_class = run.traffic_class
        self.sampling = run.sampling
        self.stop_ids = frozenset(run.stop_ids)
        self.hand_off = run.hand_off
        self.source: Offer | None = run.source if run.HasField("source") else None
        self.transport = ""  # How the KV came from the source.
        self.moving_s = 0.0  # How long its bytes took.

        self.token_ids = [*run.prompt_ids, *run.output_ids]
        self.prompt_tokens = len(run.prompt_ids)
        self.max_length = self.prompt_tokens + run.max_tokens
        # The length at which this worker's part is done.
        self.final_length = len(self.token_ids) + 1 if run.hand_off else self.max_length

        self.family = run.family
        self.stem: Stem | None = None
        self.steering: Steering | None = None
        if run.HasField("steering"):
            stop_ids = list(run.stop_ids)
            self.steering = Steering(run.steering, self.token_ids, self.prompt_tokens, stop_ids)
        # The prompt's logprobs so far. None if they are not wanted, or have been reported.
        self.scores: list[Sample] | None = [] if run.HasField("prompt_logprobs") else None
        self.scored_alternatives = run.prompt_logprobs

        self.ticket = Ticket(run.terms, len(self.token_ids), now)

        self.stage = Stage.WAITING
        self.admitted_at = now
        self.first_step_at: float | None = None
        self.blocks: list[int] = []
        self.computed = 0  # Tokens whose KV is stored, or will be by a submitted step.
        self.steps_in_flight = 0
        self.pending_tokens = 0  # To be sampled by submitted steps.
        self.pending_sample = 0  # The newest one's index among its step's samples.

    @property
    def tokens_to_compute(self) -> int:
        """How many tokens a step could take from it now."""
        length = len(self.token_ids) + self.pending_tokens
        if self.stage is not Stage.RUNNING or length >= self.final_length:
            return 0
        if self.steering and not self.steering.is_ready:
            return 0
        if self.stem and self.stem.holds_up(self):
            return 0
        return length - self.computed

    @property
    def blocks_to_start(self) -> int:
        """For every known token, so that half-done prompts cannot deadlock; plus room to grow."""
        blocks = min(blocks_for(len(self.token_ids) + BLOCK_TOKENS), self.blocks_to_finish)
        return blocks - len(self.stem.blocks) if self.stem else blocks

    @property
    def blocks_to_finish(self) -> int:
        return blocks_for(self.final_length - 1)  # The last token is never fed back.

    @property
    def expected_growth(self) -> int:
        """How many more tokens it is likely to hold KV for."""
        return min(self.ticket.tokens_left, self.final_length - len(self.token_ids))

    def slack_s(self, start: float) -> float:
        """How long a step that starts then may take, if it is to give the next token on time."""
        return self.ticket.next_due(start, self.pending_tokens) - start

    def standing(self, now: float, costs: StepCosts) -> Standing:
        shortest_s = work_s = costs.shortest_s
        computed = max(self.computed, self.stem.computed) if self.stem else self.computed
        tokens = len(self.token_ids) - computed
        if tokens > 1 and self.source is None:
            work_s += costs.chunk_s(computed, tokens)
        return self.ticket.standing(now, work_s, shortest_s)

    def append(self, token_id: int, now: float) -> str:
        """Take its next token. Returns why the request is finished, or an empty string."""
        self.token_ids.append(token_id)
        self.ticket.note_token(now)
        if token_id in self.stop_ids:
            return "stop"
        return "length" if len(self.token_ids) == self.max_length else ""


@dataclass(slots=True)
class Chunk:
    """A sequence's share of one step."""

    sequence: Sequence
    tokens: int
    is_sampled: bool  # Whether it reaches the sequence's end, so that a new token follows.
