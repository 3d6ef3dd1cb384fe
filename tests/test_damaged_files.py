"""Whatever is done to a file, its parser gives a result or an error that is meant for users."""

import asyncio
import contextlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotstage.config.policy.load import parse_config
from hotstage.config.policy.types import Policy
from hotstage.errors import SetupError
from hotstage.router.api.batches.lines import read_lines
from hotstage.tools.load.prompts import read_prompts
from hotstage.tools.load.traces import read_trace
from tests.support.batches import COMPLETE, jsonl, request

EXAMPLE = Path(__file__).parents[1] / "deploy/chat.yaml"
POLICY = b"".join(line for line in EXAMPLE.read_bytes().splitlines(True) if b"#" not in line)
AZURE = b"TIMESTAMP,ContextTokens,GeneratedTokens\n" + b"2023-11-16 18:15:46.68,374,44\n" * 3
MOONCAKE = b'{"timestamp": 0, "input_length": 700, "output_length": 5, "hash_ids": [0, 1]}\n' * 3
PROMPTS = b'{"prompt": "Hi", "max_tokens": 3}\n{"messages": [{"role": "user", "content": "Hi"}]}\n'
WORDS = (
    b"null nan inf -1 0 1e999 99999999999999999999 true [] {} [[ {{ \" ' , ; : - & * ! | \\ud800"
)
DEBRIS = st.sampled_from([*WORDS.split(), b"", b"\n", b"\r", b"\t", b"\0"]) | st.binary(max_size=4)


@st.composite
def damaged(draw, content):
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        content = content[:start] + draw(DEBRIS) + content[start + draw(st.integers(0, 8)) :]
    return content


@settings(max_examples=300)
@given(damaged(POLICY))
def test_a_policy(content):
    try:
        parse_config(content, EXAMPLE)
    except SetupError as error:
        assert EXAMPLE.name in str(error)  # noqa: PT017


@pytest.mark.parametrize("whole", [AZURE, MOONCAKE, PROMPTS], ids=["azure", "mooncake", "prompts"])
@settings(max_examples=300)
@given(data=st.data())
def test_a_file_of_load(whole, data, tmp_path):
    (path := tmp_path / "load").write_bytes(data.draw(damaged(whole)))
    with contextlib.suppress(SetupError):
        calls = read_prompts(path) if whole is PROMPTS else read_trace(path, Policy())
        assert all(call.at_s >= 0 and call.output_tokens > 0 for call in calls)


@given(damaged(jsonl(map(request, range(3)))), st.integers(1, 50))
def test_a_batchs_lines_are_the_same_however_they_arrive(content, chunk_bytes):
    async def lines(size):
        async def chunks():
            for start in range(0, len(content), size):
                yield content[start : start + size]

        return [line async for line in read_lines(chunks(), COMPLETE)]

    assert asyncio.run(lines(chunk_bytes)) == asyncio.run(lines(len(content)))
