"""A step being filled. Whatever joins must leave it within the targets of all that is in it."""

import math

from hotstage.core.sequence import Chunk, Sequence
from hotstage.core.step_time import StepCosts
from hotstage.decode_workers.lanes import Lane
from hotstage.prefill_workers.chunks import cut_chunk


class Share:
    """One lane's part of the step."""

    def __init__(self, lane: Lane, owed_s: float) -> None:
        self.lane = lane
        self.chunks: list[Chunk] = []
        self.seconds = 0.0
        self.tokens_left = lane.rules.max_batch_tokens
        self.owed_s = owed_s  # Kept free for it, whatever the others' deadlines.

    @property
    def is_full(self) -> bool:
        return self.tokens_left == 0 or len(self.chunks) >= self.lane.capacity


class Draft:
    def __init__(self, shares: list[Share], costs: StepCosts, start: float, fill_s: float) -> None:
        self.seconds = costs.step_s
        self._costs = costs
        self._start = start
        self._is_empty = True
        self._owed_s = sum(share.owed_s for share in shares)
        self._deadline_s = math.inf  # Any longer, and a token in it comes late.
        self._keep_up_s = math.inf  # Any longer, and a stream in it falls further behind.
        self._fill_s = fill_s - costs.step_s  # What is left for work besides due decodes.

    def take_due_decodes(self, share: Share, sequences: list[Sequence]) -> None:
        """Streams that are behind still step together: leaving some out would not help them."""
        for sequence in sequences:
            cost_s = self._costs.decode_s(sequence.computed)
            if not self._admits(share, cost_s, self._keep_up_s - self.seconds - self._owed_s):
                return
            self._add(share, Chunk(sequence, 1, is_sampled=True), cost_s)
            allowed_s = self._honour(sequence)
            pace_s = sequence.ticket.pace_s
            keep_up_s = allowed_s if pace_s == math.inf else max(allowed_s, pace_s)
            self._keep_up_s = min(self._keep_up_s, keep_up_s)

    def take_decodes(self, share: Share, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            cost_s = self._costs.decode_s(sequence.computed)
            if not self._admits(share, cost_s, self._room_s()):
                return
            self._add(share, Chunk(sequence, 1, is_sampled=True), cost_s)
            self._fill_s -= cost_s

    def take_prompts(self, share: Share, sequences: list[Sequence], *, are_due: bool) -> None:
        for sequence in sequences:
            if share.is_full:
                return
            room_s = max(self._room_s(), 0.0) + share.owed_s
            least = 1 if self._is_empty or share.owed_s > 0 else 0
            chunk = cut_chunk(sequence, self._costs, room_s, least, share.tokens_left)
            if chunk.tokens == 0:
                return
            cost_s = self._costs.chunk_s(sequence.computed, chunk.tokens)
            self._add(share, chunk, cost_s)
            self._fill_s -= cost_s
            if not chunk.is_sampled:
                return
            if are_due:
                self._honour(sequence)

    def limit_to(self, seconds: float) -> None:
        """Nothing more may make the step longer than this."""
        self._deadline_s = min(self._deadline_s, seconds)

    def _room_s(self) -> float:
        return min(self._deadline_s - self.seconds, self._fill_s) - self._owed_s

    def _admits(self, share: Share, cost_s: float, room_s: float) -> bool:
        return not share.is_full and (cost_s <= room_s or share.owed_s > 0 or self._is_empty)

    def _add(self, share: Share, chunk: Chunk, cost_s: float) -> None:
        share.chunks.append(chunk)
        share.tokens_left -= chunk.tokens
        share.seconds += cost_s
        self.seconds += cost_s
        self._is_empty = False
        if share.owed_s > 0:
            repaid_s = min(cost_s, share.owed_s)
            share.owed_s -= repaid_s
            self._owed_s -= repaid_s

    def _honour(self, sequence: Sequence) -> float:
        """Keep the step short enough for the sequence's token, with headroom for a slow step."""
        ticket = sequence.ticket
        left_s = ticket.next_due(self._start, sequence.pending_tokens) - self._start
        allowed_s = left_s / (1 + ticket.headroom * self._costs.spread)
        self.limit_to(allowed_s)
        return allowed_s
