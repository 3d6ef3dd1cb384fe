"""Tensor-parallel workers on real Ray, in placement groups."""

import psutil
import pytest
import torch

from tests.support.models import FOUR_KV_HEADS, logits_of, save_tiny_model
from tests.support.server import serving, wait_for


@pytest.mark.slow
def test_heads_are_resharded_between_pools_and_a_dead_rank_is_replaced(tmp_path):
    oracle = save_tiny_model(tmp_path / "model", **FOUR_KV_HEADS)
    (tmp_path / "policy.yaml").write_text("workers: {tensor_parallel: {prefill: 2, decode: 1}}")
    flags = ["--model", tmp_path / "model", "--config", tmp_path / "policy.yaml"]
    flags += ["--placement", "split", "--dtype", "float32", "--device", "cpu"]

    with serving(tmp_path, *flags) as server:

        def prefill_ids():
            return {w["id"] for w in server.status()["workers"] if w["role"] == "prefill"}

        def logprobs():
            reply = server.client.completions.create(
                model=server.model, prompt=prompt, max_tokens=6, temperature=0, logprobs=0
            )
            return reply.choices[0].logprobs.token_logprobs

        prompt = list(range(40))
        before = logprobs()
        assert before == expected_logprobs(oracle, prompt, 6)
        status = server.status()
        assert [pair["transport"] for pair in status["pairs"]] == ["shm"]
        assert status["exact"] is False

        first = prefill_ids()
        [follower] = [p for p in server.process.children(recursive=True) if is_follower(p)]
        follower.kill()
        wait_for(lambda: prefill_ids() - first)
        assert logprobs() == before


def is_follower(process):
    try:
        return "run_follower" in " ".join(process.cmdline())
    except psutil.Error:
        return False


def expected_logprobs(oracle, prompt, tokens):
    ids = oracle.generate(torch.tensor([prompt]), max_new_tokens=tokens, eos_token_id=None)[0]
    logits = logits_of(oracle, ids[:-1].tolist())[len(prompt) - 1 :]
    return pytest.approx(logits.log_softmax(1).max(1).values.tolist(), abs=1e-4)
