"""Works out which logged requests shared a prefix, from how much of each was found in a cache.

The log names no prefix, because a name would let its reader test a guess at a prompt. So a cached
prefix is taken to come from the tenant's latest request that had a boundary at the same block: the
end of its prompt or its answer, as in a conversation, or the end of its own cached part, as with a
system prompt. Failing that, it comes from the latest request that was long enough.
"""

import itertools
from collections import Counter, defaultdict, deque
from dataclasses import replace

from hotstage.kv_cache.spec import BLOCK_TOKENS, reusable_blocks
from hotstage.tools.load.calls import Call

PART_TOKENS = 4 * BLOCK_TOKENS  # Smaller parts would slow every replay.
RECENT_PROMPTS = 256  # Of each tenant.

Parts = tuple[int, ...]


def with_shared_prefixes(calls: list[Call], cached_tokens: list[int]) -> list[Call]:
    """The calls in order of arrival, each with the parts that it shares with another."""
    in_order = sorted(zip(calls, cached_tokens, strict=True), key=lambda p: (p[0].at_s, p[1]))
    if not any(cached_tokens):
        return [call for call, _ in in_order]
    prompts = _prompts(in_order)
    uses = Counter(itertools.chain.from_iterable(prompts))
    return [
        replace(call, part_ids=tuple(p for p in parts if uses[p] > 1), part_tokens=PART_TOKENS)
        for (call, _), parts in zip(in_order, prompts, strict=True)
    ]


def _prompts(in_order: list[tuple[Call, int]]) -> list[Parts]:
    new_ids = itertools.count()
    by_boundary: dict[tuple[str, int], Parts] = {}
    recent: defaultdict[str, deque[Parts]] = defaultdict(lambda: deque(maxlen=RECENT_PROMPTS))
    prompts = []
    for call, cached in in_order:
        cached_blocks, cached_parts = cached // BLOCK_TOKENS, cached // PART_TOKENS
        source = by_boundary.get((call.tenant, cached_blocks))
        if source is None:
            source = next((p for p in recent[call.tenant] if len(p) >= cached_parts), ())
        length = call.prompt_tokens // PART_TOKENS
        parts = tuple(itertools.islice(itertools.chain(source[:cached_parts], new_ids), length))
        prompts.append(parts)

        recent[call.tenant].appendleft(parts)
        answered_blocks = reusable_blocks(call.prompt_tokens + call.output_tokens)
        for blocks in (cached_blocks, call.prompt_tokens // BLOCK_TOKENS, answered_blocks):
            by_boundary[call.tenant, blocks] = parts
    return prompts
