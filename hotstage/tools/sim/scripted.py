"""Answers of a chosen length for callers who send no `max_tokens`, so that load can be replayed.

The request's seed holds the length at which it ends. Only the engine looks at it.
"""

from collections.abc import Callable
from concurrent.futures import Future

from hotstage.kv_cache.block_pool import BLOCK_TOKENS
from hotstage.kv_transfer.layout import KVLayout, KVMemory
from hotstage.kv_transfer.shm import SharedKV
from hotstage.step import Sample, Step
from hotstage.tools.load.calls import Call
from hotstage.tools.load.made_up import made_up_prompt

FIRST_WORD, WORDS = 1000, 100  # Ids of ordinary words, each of which is an event to stream.


def scripted_prompt(call: Call, salt: str) -> list[int]:
    """One random block is enough to keep the rest out of every cache, and is quicker to make."""
    drawn = min(len(call.part_ids) * call.part_tokens + BLOCK_TOKENS, call.prompt_tokens)
    start = made_up_prompt(call, drawn, range(FIRST_WORD, FIRST_WORD + WORDS), salt)
    return start + [FIRST_WORD] * (call.prompt_tokens - drawn)


def scripted_tokens(step: Step, eos_id: int) -> list[int]:
    return [
        eos_id if span.end + 1 == span.sampling.seed else FIRST_WORD + span.start % WORDS
        for span in step.spans
        if span.sampling is not None
    ]


class HollowEngine:
    """Computes and stores nothing, for simulations that ask only how long things take."""

    exact = True
    fingerprint = "hollow"
    eos_id = 0

    def __init__(self, kv_blocks: int) -> None:
        layout = KVLayout(layers=1, block_bytes=1, contents="hollow")
        self.kv: KVMemory = SharedKV.create(layout, kv_blocks)

    def submit(self, step: Step, on_layers: Callable[[int], None]) -> Future[list[Sample]]:
        done: Future[list[Sample]] = Future()
        done.set_result([Sample(token_id) for token_id in scripted_tokens(step, self.eos_id)])
        return done
