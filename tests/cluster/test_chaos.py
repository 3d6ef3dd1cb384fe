import asyncio
import itertools
import json
import signal

import pytest

from benchmarks.reliability.chaos import POLICY, run_chaos
from hotstage.cli.drain import drain_worker
from tests.support.models import save_tiny_model
from tests.support.server import serving


def begun_stream(server, max_tokens):
    options = {"max_tokens": max_tokens, "temperature": 0, "extra_body": {"ignore_eos": True}}
    return server.client.completions.create(model=server.model, prompt="Hi", stream=True, **options)


def text_of(stream):
    return "".join(event.choices[0].text for event in stream)


def drain_under_a_long_stream(server):
    """The chaos run's own answers are so short that they may all end before they can move."""
    calm = text_of(begun_stream(server, 2000))
    moved_before = server.status()["restarts"].get("drained", 0)
    stream = begun_stream(server, 2000)
    start = text_of(itertools.islice(stream, 100))
    decoder = max(server.status()["workers"], key=lambda worker: worker["kv_blocks_used"])
    drain_worker(server.url, decoder["id"], undo=False)
    assert start + text_of(stream) == calm
    assert server.status()["restarts"]["drained"] == moved_before + 1


@pytest.mark.slow
def test_no_fault_changes_a_token_and_a_stopping_cluster_finishes_its_streams(tmp_path):
    save_tiny_model(tmp_path / "model", max_position_embeddings=2048)
    (tmp_path / "policy.json").write_text(json.dumps(POLICY))
    flags = [
        "--model",
        tmp_path / "model",
        "--config",
        tmp_path / "policy.json",
        "--log-format",
        "json",
    ]
    with serving(tmp_path, *flags, "--device", "cpu") as server:
        faults = ["kill", "freeze", "drain", "SIGTERM"]
        findings = asyncio.run(run_chaos(server.url, faults, seed=0))
        assert (findings.failures, findings.differing) == ([], 0)
        assert findings.compared > 1000
        assert server.status()["restarts"]["lost"] > 0
        assert server.status()["workers_lost"] >= 2

        drain_under_a_long_stream(server)

        stream = begun_stream(server, 400)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0

    losses = [json.loads(line) for line in server.output.splitlines() if "Lost " in line]
    assert {loss["level"] for loss in losses} == {"WARNING"}
