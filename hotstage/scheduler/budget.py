"""A step being filled. Whatever joins must leave it within the targets of all that is in it.

A class's due decodes may make the step as long as their pace allows, even if they are behind:
leaving some of them out would not help the rest. All other work gets only the time that the
deadlines in the step leave over, and at most `fill_s`, so that a newcomer never waits long.
"""

import math

from hotstage.scheduler.chunks import cut_chunk
from hotstage.scheduler.lanes import Lane
from hotstage.scheduler.sequence import Chunk, Sequence
from hotstage.slo.step_time import StepCosts
from hotstage.step import MAX_STEP_SAMPLES, MAX_STEP_TOKENS


class Share:
    """One lane's part of the step."""

    def __init__(self, lane: Lane, owed_s: float, overdue: list[Sequence]) -> None:
        self.lane = lane
        self.chunks: list[Chunk] = []
        self.seconds = 0.0
        self.tokens_left = lane.rules.max_batch_tokens
        self.owed_s = owed_s  # Kept free for it, whatever the others' deadlines.
        self.overdue = set(overdue)
        self.overdue_s = 0.0

    @property
    def is_full(self) -> bool:
        return self.tokens_left == 0 or len(self.chunks) >= self.lane.capacity

    @property
    def leaves_overdue_waiting(self) -> bool:
        return bool(self.overdue - {chunk.sequence for chunk in self.chunks if chunk.is_sampled})

    def add(self, chunk: Chunk, cost_s: float) -> None:
        self.chunks.append(chunk)
        self.tokens_left -= chunk.tokens
        self.seconds += cost_s
        self.owed_s = max(self.owed_s - cost_s, 0.0)
        if chunk.sequence in self.overdue:
            self.overdue_s += cost_s


class StepBuilder:
    def __init__(self, shares: list[Share], costs: StepCosts, start: float, fill_s: float) -> None:
        self.seconds = costs.step_s
        self._costs = costs
        self._start = start
        self._chunks = 0
        self._samples_left = MAX_STEP_SAMPLES
        self._tokens_left = MAX_STEP_TOKENS
        self._owed_s = sum(share.owed_s for share in shares)
        self._limit_s = math.inf
        self._fill_left_s = fill_s - costs.step_s

    def take_due_decodes(self, share: Share, sequences: list[Sequence], longest_s: float) -> None:
        longest_s = min(longest_s, self._limit_s)
        for sequence in sequences:
            if not self._take_decode(share, sequence, longest_s - self.seconds):
                return
            allowed_s, tpot_budget_s = self._honour(sequence), sequence.deadlines.tpot_budget_s
            longest_s = min(
                longest_s, allowed_s if tpot_budget_s == math.inf else max(allowed_s, tpot_budget_s)
            )

    def take_decodes(self, share: Share, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            before_s = self.seconds
            if not self._take_decode(share, sequence, self._room_s()):
                return
            self._fill_left_s -= self.seconds - before_s

    def take_due_prompts(self, share: Share, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if not self._take_prompt(share, sequence):
                return
            self._honour(sequence)

    def take_prompts(self, share: Share, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if not self._take_prompt(share, sequence):
                return

    def make_room_for(self, prompt: Sequence) -> None:
        """Let it exceed `fill_s`, though no deadline."""
        whole_s = self._costs.chunk_s(prompt.computed, prompt.tokens_to_compute + 1)
        self._fill_left_s = max(self._fill_left_s, whole_s + self._owed_s)

    def limit_to(self, seconds: float) -> None:
        """Nothing more may make the step longer than this."""
        self._limit_s = min(self._limit_s, seconds)

    @property
    def spare_s(self) -> float:
        return max(self._room_s(), 0.0)

    def _room_s(self) -> float:
        return min(self._limit_s - self.seconds, self._fill_left_s)

    def _must_take(self, share: Share) -> bool:
        return self._chunks == 0 or share.owed_s > 0

    def _is_full(self, share: Share) -> bool:
        return share.is_full or self._tokens_left == 0 or self._samples_left == 0

    def _take_decode(self, share: Share, sequence: Sequence, room_s: float) -> bool:
        cost_s = self._costs.decode_s(sequence.computed)
        if self._is_full(share) or not (cost_s <= room_s - self._owed_s or self._must_take(share)):
            return False
        self._add(share, Chunk(sequence, 1, is_sampled=True), cost_s)
        return True

    def _take_prompt(self, share: Share, sequence: Sequence) -> bool:
        """Takes as much as fits. Returns whether that was all of it."""
        room_s = max(self._room_s() - self._owed_s, 0.0) + share.owed_s
        least = 1 if self._must_take(share) else 0
        most = min(share.tokens_left, self._tokens_left)
        costs = self._costs
        if sequence.scores is not None:
            costs, most = costs.when_scoring(), min(most, self._samples_left)
        chunk = cut_chunk(sequence, costs, room_s, least, most)
        if self._is_full(share) or chunk.tokens == 0:
            return False
        cost_s = costs.chunk_s(sequence.computed, chunk.tokens)
        self._add(share, chunk, cost_s)
        self._fill_left_s -= cost_s
        return chunk.is_sampled

    def _add(self, share: Share, chunk: Chunk, cost_s: float) -> None:
        self._owed_s -= min(cost_s, share.owed_s)
        share.add(chunk, cost_s)
        self.seconds += cost_s
        self._chunks += 1
        self._samples_left -= 1 if chunk.sequence.scores is None else chunk.tokens
        self._tokens_left -= chunk.tokens

    def _honour(self, sequence: Sequence) -> float:
        """Keep the step short enough for the sequence's token, with headroom for a slow step."""
        margin = 1 + sequence.deadlines.headroom * self._costs.spread
        allowed_s = sequence.slack_s(self._start) / margin
        self.limit_to(allowed_s)
        return allowed_s
