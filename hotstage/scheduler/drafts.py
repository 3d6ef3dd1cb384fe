"""Which guessed tokens a step of decodes should check besides.

A guess is one more decode in the step, as if it were right. It counts only if it equals the token
that the model samples before it, so guessing changes no answer. It is tried only if it is expected
to yield tokens faster than the step does without it: under load, or after bad guesses, none is.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from hotstage.kv_cache.manager import KVCacheManager
from hotstage.scheduler.sequence import Chunk, Sequence
from hotstage.slo.step_time import StepCosts
from hotstage.speculation.proposers import MAX_DEPTH, DraftModel, NgramProposer
from hotstage.step import MAX_STEP_SAMPLES, MAX_STEP_TOKENS

MARGIN = 1.15  # A guess must do this much better than break even, since chances are estimates.
UNKNOWN = 0  # Stands in for a token that the draft model has yet to supply.


@dataclass(slots=True)
class Guess:
    """One sequence's."""

    token_ids: list[int] = field(default_factory=list)
    catch_up: int = 0  # Tokens of the sequence that the draft model reads first.
    seconds: float = 0.0
    expected_tokens: float = 0.0


class Speculator:
    """For one step. `draft_cost` is a step of the draft model, as a part of one of the model."""

    def __init__(
        self,
        chunks: list[Chunk],
        step_s: float,
        spare_s: float,
        cache: KVCacheManager,
        costs: StepCosts,
        draft_cost: float,
    ) -> None:
        self.seconds = step_s
        self._limit_s = step_s + spare_s
        self._tokens = float(len(chunks))
        self._cache = cache
        self._rows_left = MAX_STEP_SAMPLES - len(chunks)
        self._catch_up_left = MAX_STEP_TOKENS
        self._costs = costs
        self._draft_cost = draft_cost
        self._drafted = sum(isinstance(chunk.sequence.proposer, DraftModel) for chunk in chunks)

    def guess(self, sequence: Sequence, most_tokens: int) -> Guess:
        """Call it before the sequence's decode is scheduled, and grow its table after."""
        position = sequence.computed + 1  # Of the first guess.
        room = self._cache.capacity_with(sequence.table, self._cache.free_blocks) - position
        depth = min(most_tokens, self._rows_left, room, sequence.final_length - position - 1)
        match sequence.proposer:
            case NgramProposer() as lookup:
                guess = self._look_up(sequence, lookup, min(depth, MAX_DEPTH))
            case DraftModel() as model if self._draft_cost:
                guess = self._draft(sequence, model, min(depth, MAX_DEPTH))
            case _:
                return Guess()
        self.seconds += guess.seconds
        self._tokens += guess.expected_tokens
        self._rows_left -= len(guess.token_ids)
        self._catch_up_left -= guess.catch_up
        return guess

    def _look_up(self, sequence: Sequence, lookup: NgramProposer, depth: int) -> Guess:
        each_s = self._costs.decode_s(sequence.computed)
        if not self._pays(Guess(), chance=1.0, each_s=each_s):
            return Guess()
        guesses, chance = lookup.guesses(), 1.0
        if sequence.pending_tokens:  # The first guess is at a token that is on its way.
            _, chance = next(guesses, (UNKNOWN, 0.0))
        return self._take_what_pays(islice(guesses, depth), chance, each_s)

    def _draft(self, sequence: Sequence, model: DraftModel, depth: int) -> Guess:
        costs, scale = self._costs, self._draft_cost
        decode_s = costs.decode_s(sequence.computed)
        each_s = decode_s + scale * (decode_s + costs.step_s / self._drafted)
        guess = self._take_what_pays([(UNKNOWN, model.chance.value)] * depth, 1.0, each_s)

        model.computed = max(model.computed, sequence.table.oldest_token)
        behind = sequence.computed + 1 - model.computed
        catch_up_s = scale * costs.chunk_s(model.computed, behind - 1)
        saved_s = guess.expected_tokens * self.seconds / self._tokens - guess.seconds
        steps_left = sequence.expected_growth / (1 + guess.expected_tokens)
        if not guess.token_ids or saved_s * steps_left <= catch_up_s:
            model.chance.forget_a_little()
            return Guess()

        room_s = self._limit_s - self.seconds
        if guess.seconds + catch_up_s <= room_s and behind <= self._catch_up_left:
            guess.catch_up, guess.seconds = behind, guess.seconds + catch_up_s
            return guess
        fitting = costs.tokens_within(model.computed, room_s / scale - costs.step_s)
        tokens = min(fitting, behind - 1, self._catch_up_left)
        seconds = scale * (costs.step_s + costs.chunk_s(model.computed, tokens))
        return Guess(catch_up=tokens, seconds=seconds) if tokens else Guess()

    def _take_what_pays(
        self, guesses: Iterable[tuple[int, float]], chance: float, each_s: float
    ) -> Guess:
        taken = Guess()
        for token_id, own_chance in guesses:
            chance *= own_chance
            if not self._pays(taken, chance, each_s):
                break
            taken.token_ids.append(token_id)
            taken.seconds += each_s
            taken.expected_tokens += chance
        return taken

    def _pays(self, taken: Guess, chance: float, each_s: float) -> bool:
        seconds = self.seconds + taken.seconds
        tokens_per_s = (self._tokens + taken.expected_tokens) / seconds
        return seconds + each_s <= self._limit_s and chance > MARGIN * each_s * tokens_per_s
