"""A cluster as an operator exposes it, with TLS and a key, is killed in the middle of a batch."""

import json
import subprocess

import numpy as np
import openai
import pytest

from tests.support.batches import COMPLETE, ids, jsonl, request
from tests.support.server import HOTSTAGE, serving, wait_for
from tests.support.tls import save_certificates

LINES = 400
KEY = "sk-overnight"


@pytest.mark.slow
def test_each_line_comes_back_once_after_kill_9(tiny, minilm, tmp_path, monkeypatch):
    authority, certificate, key = save_certificates(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(authority))
    monkeypatch.setenv("HOTSTAGE_API_KEY", KEY)
    policy = tmp_path / "policy.yaml"
    flags = ["--model", tiny.folder, "--config", policy, "--device", "cpu", "--prefill", "0"]
    flags += ["--tls-cert", certificate, "--tls-key", key]
    requests = [request(n, prompt=f"CONFIDENTIAL {n}", max_tokens=40) for n in range(LINES)]

    # Few lines run at once, so that the kill finds some stored, some running and some unread.
    policy.write_text("classes: {batch: {max_requests: 8, batching: {max_wait: 5ms}}}")
    with serving(tmp_path, *flags) as server:
        client = server.client
        file = client.files.create(file=("in.jsonl", jsonl(requests)), purpose="batch")
        batch = client.batches.create(
            input_file_id=file.id, endpoint=COMPLETE, completion_window="24h"
        )
        stored = wait_for(lambda: client.batches.retrieve(batch.id).request_counts.completed)
        server.kill()
    log = tmp_path / "state/requests.jsonl"
    logged_before = len(log.read_text().splitlines())

    policy.write_text(f"embeddings: {{id: {minilm.folder}, served_name: mini}}")
    with serving(tmp_path, *flags) as server:
        client = server.client
        output_id = wait_for(lambda: client.batches.retrieve(batch.id).output_file_id)
        rows = [json.loads(line) for line in client.files.content(output_id).content.splitlines()]
        assert ids(rows) == list(range(LINES))
        assert client.batches.retrieve(batch.id).usage.output_tokens == 40 * LINES

        reply = client.embeddings.create(model="mini", input=["A cat", "A kitten", "Taxes"])
        cat, kitten, taxes = np.array([item.embedding for item in reply.data])
        assert cat @ kitten > 0.7 > 0.3 > cat @ taxes

        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="sk-wrong").models.list()
        chat = [*HOTSTAGE, "chat", "Hello", "--url", server.url]
        subprocess.run(chat, check=True, capture_output=True)

    run_again = [json.loads(line) for line in log.read_text().splitlines()[logged_before:]]
    generated = [line for line in run_again if not line.get("embedded_inputs")]
    assert len(run_again) - len(generated) == 1
    assert 0 < sum(line["route"] == "batch" for line in generated) <= LINES - stored
    logs = [log, tmp_path / "output.txt", *(tmp_path / "state/ray-logs").rglob("*.*")]
    for path in logs:
        assert KEY.encode() not in path.read_bytes()
        assert b"CONFIDENTIAL" not in path.read_bytes()
