import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest

from tests.support.server import serving, wait_for

# Each answer has a decode worker's steps to itself, and most callers are turned away.
POLICY = "classes: {interactive: {slo: {tpot: 1s}, max_requests: 3, batching: {max_batch_size: 1}}}"


@pytest.mark.slow
def test_a_load_step_scales_a_pool_up_and_then_down_and_breaks_no_stream(tiny, tmp_path):
    (tmp_path / "policy.yaml").write_text(POLICY)
    flags = ["--model", tiny.folder, "--config", tmp_path / "policy.yaml", "--device", "cpu"]
    flags += ["--prefill", "0", "--max-decode", "2", "--scale-down-after", "2"]
    with serving(tmp_path, *flags) as server, ThreadPoolExecutor(6) as callers:
        step_is_over, test_is_over = threading.Event(), threading.Event()

        options = {"seed": 1, "max_tokens": 400, "extra_body": {"ignore_eos": True}}
        create = partial(
            server.client.completions.create, model=server.model, prompt="Hi", **options
        )

        def whole():
            return create().choices[0].text

        def streamed():
            return "".join(chunk.choices[0].text for chunk in create(stream=True))

        def keep_asking(ask, until, pause_s):
            answers = set()
            while not until.wait(pause_s):
                try:
                    answers.add(ask())
                except openai.RateLimitError:
                    continue
            return answers

        began_at, calm = time.monotonic(), whole()
        answer_s = time.monotonic() - began_at  # So the load is as heavy on any machine.
        steady = callers.submit(keep_asking, streamed, test_is_over, 4 * answer_s)
        step = [callers.submit(keep_asking, whole, step_is_over, answer_s / 2) for _ in range(5)]
        try:
            wait_for(lambda: len(server.status()["workers"]) == 2)
            wait_for(lambda: all(worker["running"] for worker in server.status()["workers"]))
            step_is_over.set()
            wait_for(lambda: len(server.status()["workers"]) == 1)
        finally:
            step_is_over.set()
            test_is_over.set()
        answers = itertools.chain.from_iterable(caller.result() for caller in [steady, *step])
        assert set(answers) == {calm}
        assert server.status()["workers_lost"] == 0
