"""One attempt at a request, as the worker that runs it sees it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol, Self

from hotstage.kv_cache.block_pool import BLOCK_TOKENS, BlockPool, blocks_for, reusable_blocks
from hotstage.kv_cache.hashes import Prefixes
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

        self.prefixes = Prefixes(run.cache_scope, self.token_ids)
        self.cached_tokens = 0  # That its first step found computed.
        self.borrowed_blocks = 0  # Of its cached ones: those that others held when it last looked.
        self.published_blocks = 0

        self.deadlines = Deadlines(run.slo, len(self.token_ids), now)

        self.stage = Stage.WAITING
        self.admitted_at = now
        self.first_step_at: float | None = None
        self.blocks: list[int] = []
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
    def first_blocks(self) -> int:
        """For every known token, so that half-done prompts cannot deadlock; plus room to grow."""
        return min(blocks_for(len(self.token_ids) + BLOCK_TOKENS), self.blocks_to_finish)

    @property
    def blocks_to_start(self) -> int:
        """That it would take from the free ones."""
        return self.first_blocks - self.borrowed_blocks

    @property
    def blocks_to_finish(self) -> int:
        return blocks_for(self.final_length - 1)  # The last token is never fed back.

    @property
    def expected_growth(self) -> int:
        """How many more tokens it is likely to hold KV for."""
        return min(self.deadlines.tokens_left, self.final_length - len(self.token_ids))

    @property
    def reusable_blocks(self) -> int:
        if self.scores is not None:
            return 0  # It needs the logits of every token.
        return reusable_blocks(self.source.tokens if self.source else len(self.token_ids))

    def look_in(self, pool: BlockPool) -> list[int]:
        """While it waits: the cached blocks that it would start from. They count as computed."""
        blocks = pool.find(self.prefixes.up_to(self.reusable_blocks))
        self.computed = len(blocks) * BLOCK_TOKENS
        self.published_blocks = len(blocks)
        self.borrowed_blocks = sum(map(pool.is_held, blocks))
        return blocks

    def publish_to(self, pool: BlockPool) -> None:
        """Let others find the blocks that it has filled."""
        whole = min(self.computed, len(self.token_ids)) // BLOCK_TOKENS
        if whole > self.published_blocks:
            digests = self.prefixes.up_to(whole)
            for index in range(self.published_blocks, whole):
                pool.publish(self.blocks[index], digests[index])
            self.published_blocks = whole

    def will_compute_for(self, waiting: "Sequence") -> bool:
        """Whether it has yet to compute the very block that the other lacks first."""
        blocks = waiting.published_blocks + 1
        if self.stage is not Stage.RUNNING or blocks > waiting.reusable_blocks:
            return False
        is_to_come = self.computed < blocks * BLOCK_TOKENS <= len(self.token_ids)
        return is_to_come and self.prefixes.up_to(blocks)[-1] == waiting.prefixes.up_to(blocks)[-1]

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
