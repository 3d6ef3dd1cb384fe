"""How a step takes prompts: in order, and in chunks, so that no step grows without bound."""

from collections.abc import Iterable

from hotstage.core.sequence import Chunk, Sequence


def plan_chunks(prompts: Iterable[Sequence], budget_tokens: int) -> list[Chunk]:
    """Fill the budget, splitting the last prompt if it does not fit."""
    chunks = []
    for sequence in prompts:
        if budget_tokens <= 0:
            break
        tokens = min(sequence.tokens_to_compute, budget_tokens)
        chunks.append(Chunk(sequence, tokens, is_sampled=tokens == sequence.tokens_to_compute))
        budget_tokens -= tokens
    return chunks
