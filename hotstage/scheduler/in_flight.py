"""A step that has been submitted, and how a plan's chunks and guesses become its spans."""

from hotstage.scheduler.drafts import Guess
from hotstage.scheduler.sequence import Chunk, Sequence
from hotstage.speculation.proposers import DraftModel
from hotstage.step import Drafting, Span, Step


class InFlightBatch:
    def __init__(self, predicted_s: float, now: float) -> None:
        self.spans: list[tuple[Sequence, Span]] = []
        self.draftings: list[Drafting] = []
        self.predicted_s = predicted_s
        self.began_at = now  # Or when it was submitted, while it waits behind another.
        self.has_prompts = False
        self.has_guesses = False
        self.on_trial = ""  # The request, if it has this step to itself for that reason.
        self._samples = 0

    def add(self, chunk: Chunk, guess: Guess | None) -> None:
        """This advances the sequence, as if the step had run."""
        sequence, span = chunk.sequence, _span_of(chunk)
        self._append(sequence, span)
        if guess:
            self._add_guess(sequence, span, guess)
        sequence.computed += chunk.tokens
        self.has_prompts |= chunk.tokens > 1
        if sequence.is_on_trial:
            self.on_trial = sequence.key.request_id

    def step(self, layers_per_report: int = 0) -> Step:
        spans = [span for _, span in self.spans]
        return Step(spans=spans, draftings=self.draftings, layers_per_report=layers_per_report)

    def _append(self, sequence: Sequence, span: Span) -> None:
        self.spans.append((sequence, span))
        sequence.spans_in_flight += 1
        self._samples += len(span.scored_ids)
        if span.sampling is None:
            return
        if not span.is_draft:
            sequence.pending_tokens += 1
            sequence.pending_sample = self._samples
        self._samples += 1

    def _add_guess(self, sequence: Sequence, decode: Span, guess: Guess) -> None:
        spans = [
            Span(
                start=position,
                token_ids=[token_id],
                tables=sequence.table.block_ids,
                sampling=sequence.sampling,
                processors=sequence.processors,
                is_draft=True,
            )
            for position, token_id in enumerate(guess.token_ids, start=decode.end)
        ]
        for span in spans:
            self._append(sequence, span)
        self.has_guesses |= bool(spans)
        if guess.catch_up and isinstance(model := sequence.proposer, DraftModel):
            unread = Span(
                start=model.computed,
                token_ids=sequence.token_ids[model.computed : model.computed + guess.catch_up],
                tables=sequence.table.block_ids,
                sampling=sequence.sampling if spans else None,
                pending_sample=decode.pending_sample if spans else None,
            )
            self.draftings.append(Drafting(unread, spans))
            model.computed += guess.catch_up


def _span_of(chunk: Chunk) -> Span:
    sequence = chunk.sequence
    start, end = sequence.computed, sequence.computed + chunk.tokens
    span = Span(
        start=start,
        token_ids=sequence.token_ids[start:end],
        tables=sequence.table.block_ids,
        sampling=sequence.sampling if chunk.is_sampled else None,
        pending_sample=sequence.pending_sample if sequence.pending_tokens else None,
        processors=sequence.processors if chunk.is_sampled else None,
    )
    if sequence.scores is not None:
        span.scored_ids = tuple(sequence.token_ids[start + 1 : end + 1])
        span.prompt_top_logprobs = sequence.prompt_top_logprobs
    return span
