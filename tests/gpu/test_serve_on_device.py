"""The whole of `hotstage serve` on stand-in cards, beside the reference back end on the CPU."""

import contextlib

import psutil
import pytest

from tests.support.cuda import Card, Host, launcher
from tests.support.cuda.host import MIB
from tests.support.models import save_tiny_model
from tests.support.server import serving, wait_for

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

CHAT = {
    "messages": [{"role": "user", "content": "Hi there"}],
    "max_tokens": 8,
    "temperature": 1,
    "seed": 1,
    "logprobs": True,
    "stream": True,
}
# The interpreter is slower than any real card, so it would miss the built-in targets.
POLICY = "classes: {interactive: {slo: none}}\n"
BUSY = Card(foreign_bytes=1000 * MIB)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32}
    save_tiny_model(folder, **shape, num_hidden_layers=2, max_position_embeddings=48)
    return folder


@pytest.fixture(scope="module")
def reference_answer(model, tmp_path_factory):
    folder, workers = tmp_path_factory.mktemp("reference"), "workers: {backend: reference}"
    with started(model, folder, workers, "--device", "cpu", "--prefill", "0") as server:
        tokens = list(chat(server))
    assert len(tokens) == CHAT["max_tokens"]
    return [(text, pytest.approx(logprob, abs=1e-4)) for text, logprob in tokens]


@contextlib.contextmanager
def started(model, folder, workers, *flags, under=()):
    (folder / "policy.yaml").write_text(POLICY + workers)
    flags = ["--model", model, "--config", folder / "policy.yaml", "--dtype", "float32", *flags]
    with serving(folder, *flags, under=under) as server:
        yield server
        assert "Traceback" not in server.output


def chat(server):
    for chunk in server.client.chat.completions.create(model=server.model, **CHAT):
        if logprobs := chunk.choices[0].logprobs:
            yield from ((token.bytes, token.logprob) for token in logprobs.content)


def pools_of(status):
    return {worker["role"]: worker["kv_blocks_total"] for worker in status["workers"]}


def test_a_chat_is_handed_off_between_two_cards_that_are_slow_to_map(
    model, reference_answer, tmp_path
):
    host = Host(tmp_path, cards=(Card(), BUSY, Card()), seed=1, mapping_stall_s=3)
    with started(model, tmp_path, "", "--placement", "split", under=launcher(host)) as server:
        for line in ("Using GPU 0", "Passing over GPU 1", "Using GPU 2"):
            assert line in server.output
        assert list(chat(server)) == reference_answer
        status = server.status()
        pools = pools_of(status)
        assert [pair["transport"] for pair in status["pairs"]] == ["cuda-ipc"]
        assert (status["exact"], status["kv_transfers"], status["workers_lost"]) == (True, 1, 0)

        # The survivor must let the dead pool go, and then map the new one while it serves.
        (prefill,) = (worker for worker in status["workers"] if worker["role"] == "prefill")
        psutil.Process(prefill["pid"]).kill()
        assert list(chat(server)) == reference_answer
        wait_for(lambda: len(server.status()["workers"]) == 2)
        assert list(chat(server)) == reference_answer
        status = server.status()
        assert (status["kv_transfers"], status["workers_lost"]) == (2, 1)
        assert pools_of(status) == pools


def test_one_card_gets_one_worker_whose_death_loses_no_token(model, reference_answer, tmp_path):
    with started(model, tmp_path, "", under=launcher(Host(tmp_path, seed=2))) as server:
        (worker,) = server.status()["workers"]
        stream = chat(server)
        answer = [next(stream)]
        psutil.Process(worker["pid"]).kill()
        answer += stream
        assert answer == reference_answer
        (replacement,) = server.status()["workers"]
        assert replacement["id"] != worker["id"]
        assert replacement["kv_blocks_total"] == worker["kv_blocks_total"]
