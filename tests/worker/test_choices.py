"""Choices that share a prompt's KV, and prompts that are scored."""

import pytest

from hotstage.config.policy.types import Batching
from hotstage.step import MAX_STEP_SAMPLES
from tests.support.scenarios import finish, lanes, pools, prompt, tokens_computed
from tests.support.toy import ToyCluster


def submit_family(cluster, choices, length, **options):
    return [cluster.submit(prompt(length), family="request-0", **options) for _ in range(choices)]


@pytest.mark.parametrize("placement", ["split", "adaptive", "colocated"])
@pytest.mark.parametrize("max_tokens", [1, 6])
def test_a_prompt_is_computed_and_held_once_for_all_its_choices(placement, max_tokens):
    # Eight prompts of their own would need 168 blocks.
    cluster = ToyCluster(decode=2, placement=placement, make_engine=pools(48))
    callers = submit_family(cluster, 8, 323, max_tokens=max_tokens)
    finish(cluster)
    assert [caller.outcome for caller in callers] == ["length"] * 8
    assert tokens_computed(cluster) == 320 + 8 * (3 + max_tokens - 1)


def test_when_the_choice_that_computes_the_prompt_leaves_the_next_goes_on():
    cluster = ToyCluster(policy=lanes(Batching(max_batch_tokens=32)))
    first, *rest = submit_family(cluster, 3, 161, max_tokens=1)
    cluster.run_until(lambda: len(cluster.decode[0].steps) == 2)
    cluster.cancel(first)
    finish(cluster)
    assert [caller.outcome for caller in rest] == ["length"] * 2
    assert tokens_computed(cluster) == 160 + 2


def test_choices_move_together_when_their_worker_dies():
    cluster = ToyCluster(decode=3)
    callers = submit_family(cluster, 4, 100, max_tokens=20)
    cluster.run_until(lambda: len(callers[-1].tokens) == 5)
    next(worker for worker in cluster.decode if worker.steps).kill()
    finish(cluster)
    assert len({tuple(caller.record.workers) for caller in callers}) == 1
    assert [caller.outcome for caller in callers] == ["length"] * 4


def test_a_scored_prompt_keeps_each_step_within_its_rows_of_logits():
    cluster = ToyCluster(policy=lanes(), make_engine=pools(512))
    scored = [cluster.submit(prompt(1500), prompt_logprobs=0, max_tokens=3) for _ in range(2)]
    finish(cluster)
    rows = [
        sum(len(span.scored_ids) + (span.sampling is not None) for span in step.spans)
        for step in cluster.prefill[0].steps
    ]
    assert max(rows) == MAX_STEP_SAMPLES
    assert [len(caller.tokens[0].prompt) for caller in scored] == [1499] * 2
