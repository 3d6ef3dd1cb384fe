import asyncio
import subprocess

from hotstage.models.checkpoint import open_checkpoint
from tests.support.local import local_cluster
from tests.support.models import save_tiny_model
from tests.support.server import HOTSTAGE


def chat(*arguments, typed=""):
    command = [*HOTSTAGE, "chat", *arguments]
    return subprocess.run(command, input=typed, capture_output=True, text=True, timeout=120)


async def test_a_conversation_outlives_a_refusal_and_a_full_context(tiny):
    too_long, nearly_full = "x" * 600, "y" * 485
    typed = f"{too_long}\n\n{nearly_full}\nHello again\n"
    async with local_cluster(tiny) as cluster:
        result = await asyncio.to_thread(chat, "--url", f"{cluster.url}/v1/", typed=typed)

    _, refusal, first, forgotten, second = result.stderr.splitlines()
    assert refusal.startswith("error: messages: this model's maximum context length is 512")
    assert first.startswith("[first token")
    assert forgotten == "[the context is full, so the oldest turn is forgotten]"
    assert second.startswith("[first token")
    assert result.returncode == 0


async def test_an_answer_has_a_limit_and_says_how_to_raise_it(tiny):
    async with local_cluster(tiny) as cluster:
        cluster.router._preprocessor._eos_ids = set()  # A model that never ends.
        result = await asyncio.to_thread(chat, "Hi", "--url", cluster.url, "--max-tokens", "7")
    assert ", 7 tokens, " in result.stderr
    assert result.stderr.endswith("cut off; raise --max-tokens for more]\n")


async def test_an_answer_that_would_never_end_has_a_limit_by_default(tmp_path):
    save_tiny_model(tmp_path, max_position_embeddings=1200)
    async with local_cluster(open_checkpoint(tmp_path, "endless")) as cluster:
        cluster.router._preprocessor._eos_ids = set()
        result = await asyncio.to_thread(chat, "Hi", "--url", cluster.url)
    assert ", 1024 tokens, " in result.stderr


def test_with_no_server_it_says_how_to_start_one():
    result = chat("Hello", "--url", "127.0.0.1:1")
    assert result.returncode == 1
    assert result.stderr.startswith("error: No answer from http://127.0.0.1:1. Start `hotstage")
