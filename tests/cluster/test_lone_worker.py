"""A cluster of one worker, as on one GPU, through that worker's death."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from hotstage.router.control.starts import NO_WORKER_TIMEOUT_S
from tests.support.server import HOTSTAGE, serving, wait_for


@pytest.mark.slow
def test_requests_wait_for_a_slow_replacement_and_get_the_same_tokens(tiny, tmp_path):
    flags = ["--model", tiny.folder, "--prefill", "0", "--decode", "1", "--device", "cpu"]
    with serving(tmp_path, *flags) as server, ThreadPoolExecutor(2) as callers:

        def begin():
            chunks = server.client.completions.create(
                model=server.model,
                prompt="Hi",
                seed=1,
                max_tokens=400,
                stream=True,
                extra_body={"ignore_eos": True},
            )
            return (chunk.choices[0].text for chunk in chunks)

        calm = "".join(begin())
        victim = psutil.Process(server.status()["workers"][0]["pid"])
        victim.suspend()  # So that it surely holds the request when it dies.
        interrupted = callers.submit("".join, begin())
        victim.kill()

        (starting,) = wait_for(lambda: server.status()["starting"])
        replacement = psutil.Process(starting["pid"])
        replacement.suspend()  # As if its model were large.
        try:
            latecomer = callers.submit("".join, begin())
            shown = subprocess.check_output([*HOTSTAGE, "status", "--url", server.url], text=True)
            time.sleep(NO_WORKER_TIMEOUT_S + 2)
            assert (interrupted.done(), latecomer.done()) == (False, False)
        finally:
            replacement.resume()
        assert starting["id"] in shown
        assert "one is still starting" in shown
        assert (interrupted.result(), latecomer.result()) == (calm, calm)
        status = server.status()
        assert ([one["id"] for one in status["workers"]], status["starting"]) == (
            [starting["id"]],
            [],
        )
