import asyncio
import json
import signal

from hotstage.bench.reliability.chaos import POLICY, run_chaos
from tests.support.models import save_tiny_model
from tests.support.server import serving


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
        assert server.status()["restarts"].keys() >= {"lost", "drained"}
        assert server.status()["workers_lost"] >= 2

        options = {"max_tokens": 400, "stream": True, "extra_body": {"ignore_eos": True}}
        stream = server.client.completions.create(model=server.model, prompt="Hi", **options)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0

    losses = [json.loads(line) for line in server.output.splitlines() if "Lost " in line]
    assert {loss["level"] for loss in losses} == {"WARNING"}
