"""Helpers for stories told on a SimCluster."""

from hotstage.config.policy.types import BATCH, INTERACTIVE, Batching, Policy, TrafficClass
from tests.support.toy import LAYOUT, VOCABULARY, ToyEngine, next_token


class FallibleEngine(ToyEngine):
    """A draft model for a toy one with these windows."""

    def __init__(self, kv_blocks, right_share, windows=LAYOUT.windows):
        super().__init__(kv_blocks)
        self._windows = windows
        self._right_share = right_share

    def choose(self, context):
        right = next_token(context[0], self._windows)
        is_right = right < self._right_share * VOCABULARY
        return right if is_right else (right + 1) % VOCABULARY


def prompt(length, first=0):
    return list(range(first, first + length))


def pools(blocks=256, **by_role):
    return lambda role: ToyEngine(by_role.get(role, blocks))


def lanes(interactive=None, batch=None):
    """A policy with no targets, so that only its fixed limits size the steps."""
    return Policy(
        classes={
            INTERACTIVE: TrafficClass(batching=interactive or Batching()),
            BATCH: TrafficClass(batching=batch or Batching()),
        }
    )


def right_answer(caller, windows=LAYOUT.windows):
    tokens = list(caller.request.prompt_ids)
    for _ in range(caller.request.max_tokens):
        tokens.append(next_token(tokens, windows))
    return tokens[len(caller.request.prompt_ids) :]


def finish(cluster, windows=LAYOUT.windows):
    """Run to the end, then audit: nothing is held, and every token is the right one."""
    cluster.run_until_idle()
    cluster.assert_no_leaks()
    for caller in cluster.callers.values():
        answer = right_answer(caller, windows)
        assert caller.token_ids == answer[: len(caller.tokens)]
        assert caller.outcome != "length" or caller.token_ids == answer
        if caller.tokens and caller.request.prompt_logprobs is not None:
            # The toy model scores a row by saying what it would sample there.
            ids = caller.request.prompt_ids
            expected = [next_token(ids[:end], windows) for end in range(1, len(ids))]
            assert [token.id for token in caller.tokens[0].prompt] == expected


def stage_of(caller, worker):
    sequences = worker.core.scheduler.sequences.values()
    return next((s.stage for s in sequences if s.key.request_id == caller.request.id), None)


def tokens_in(step):
    return sum(len(span.token_ids) or 1 for span in step.spans)


def tokens_computed(cluster):
    return sum(tokens_in(step) for w in cluster.fabric.workers.values() for step in w.steps)
