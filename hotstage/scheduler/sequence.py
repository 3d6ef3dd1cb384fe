"""One attempt at a request, as the worker that runs it sees it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol, Self

from hotstage.kv_cache.manager import KVCacheManager
from hotstage.kv_cache.table import BlockTable
from hotstage.logits_processors import LogitsProcessors
from hotstage.protos.worker_pb2 import Commit, Offer, Run
from hotstage.slo.deadlines import Deadlines, Urgency
from hotstage.slo.step_time import StepCosts
from hotstage.speculation.proposers import DraftModel, NgramProposer
from hotstage.step import Sample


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
    PULLED = auto()  # The copy is whole, but the router has yet to say what follows.
    RUNNING = auto()
    ENDED = auto()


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
        self.only_pull = run.only_pull
        self.share_as: Key | None = None  # Its KV is to be offered after its next token.
        self.trial_tokens = run.trial_tokens
        self.commit: Commit | None = None  # How the KV came from the source.

        self.token_ids = [*run.prompt_ids, *run.output_ids]
        self.prompt_tokens = len(run.prompt_ids)
        self.max_length = self.prompt_tokens + run.max_tokens
        # The length at which this worker's part is done.
        self.final_length = len(self.token_ids) + 1 if run.hand_off else self.max_length

        self.processors: LogitsProcessors | None = None
        if run.HasField("processors"):
            stop_ids = list(run.stop_ids)
            self.processors = LogitsProcessors(
                run.processors, self.token_ids, self.prompt_tokens, stop_ids
            )
        # The prompt's logprobs so far. None if they are not wanted, or have been reported.
        self.scores: list[Sample] | None = [] if run.HasField("prompt_logprobs") else None
        self.prompt_top_logprobs = run.prompt_logprobs
        self.proposer = self._proposer(run.speculation)

        # The last token is never fed back, so it has no KV.
        self.table = BlockTable(run.cache_scope, self.token_ids, self.final_length - 1)
        self.cached_tokens = 0  # That its first step found computed.

        self.deadlines = Deadlines(run.slo, len(self.token_ids), now)

        self.stage = Stage.WAITING
        self.admitted_at = now
        self.first_step_at: float | None = None
        self.computed = 0  # Tokens whose KV is stored, or will be by a submitted step.
        self.spans_in_flight = 0
        self.pending_tokens = 0  # To be sampled by submitted steps.
        self.pending_sample = 0  # The newest one's index among its step's samples.

    @property
    def tokens_to_compute(self) -> int:
        """How many tokens a step could take from it now."""
        length = len(self.token_ids) + self.pending_tokens
        if self.stage is not Stage.RUNNING or length >= self.final_length:
            return 0
        if self.processors and not self.processors.is_ready:
            return 0
        return length - self.computed

    @property
    def is_on_trial(self) -> bool:
        return self.deadlines.tokens < self.trial_tokens

    @property
    def expected_growth(self) -> int:
        """How many more tokens it is likely to hold KV for."""
        return min(self.deadlines.tokens_left, self.final_length - len(self.token_ids))

    def match_prefix(self, cache: KVCacheManager) -> None:
        """While it waits, the tokens that it would find in the cache count as computed."""
        tokens = self.source.tokens if self.source else len(self.token_ids)
        if self.scores is not None:
            tokens = 0  # It needs the logits of every token.
        self.computed = cache.match_prefix(self.table, tokens, is_pull=self.source is not None)

    def will_compute_for(self, waiting: "Sequence") -> bool:
        is_running = self.stage is Stage.RUNNING
        return is_running and self.table.will_cache_for(waiting.table, self.computed)

    def slack_s(self, start: float) -> float:
        """How long a step that starts then may take, if it is to give the next token on time."""
        return self.deadlines.next_due(start, self.pending_tokens) - start

    def urgency(self, now: float, costs: StepCosts) -> Urgency:
        shortest_s = work_s = costs.shortest_s
        tokens = len(self.token_ids) - self.computed
        if tokens > 1 and self.source is None:
            work_s += costs.chunk_s(self.computed, tokens)
        return self.deadlines.urgency(now, work_s, shortest_s)

    def append(self, token_id: int, now: float) -> str:
        """Take its next token. Returns why the request is finished, or an empty string."""
        self.token_ids.append(token_id)
        self.deadlines.note_token(now)
        if token_id in self.stop_ids:
            return "stop"
        return "length" if len(self.token_ids) == self.max_length else ""

    def _proposer(self, speculation: str) -> NgramProposer | DraftModel | None:
        # A grammar or a penalty must know each token before it can treat the next.
        if self.hand_off or (self.processors and self.processors.follows_output):
            return None
        match speculation:
            case "lookup":
                return NgramProposer(self.token_ids)
            case "draft":
                return DraftModel()
            case _:
                return None


@dataclass(slots=True)
class Chunk:
    """A sequence's share of one step."""

    sequence: Sequence
    tokens: int
    is_sampled: bool  # Whether it reaches the sequence's end, so that a new token follows.

    @property
    def end(self) -> int:
        """The position after its last token, until its step is submitted."""
        return self.sequence.computed + self.tokens
