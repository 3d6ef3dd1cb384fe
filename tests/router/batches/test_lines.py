"""Batch files as people save them."""

import json

import pytest

from hotstage.router.api.batches.lines import RequestLine, read_lines
from hotstage.router.api.json_body import MAX_BODY_BYTES
from tests.support.batches import COMPLETE, jsonl, request

# Some readers take U+2028 and U+0085 for the end of a line.
REQUESTS = [request(1, prompt="Café 😸"), request(2, prompt="a\u2028b\x85c"), request(3)]
CLEAN = jsonl(REQUESTS)
BOM = "\ufeff".encode()


async def read(content, chunk_bytes=1 << 20):
    async def chunks():
        for start in range(0, len(content), chunk_bytes):
            yield content[start : start + chunk_bytes]

    return [line async for line in read_lines(chunks(), COMPLETE)]


@pytest.mark.parametrize("chunk_bytes", [1, 1000])
@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        (CLEAN, [1, 2, 3]),
        (CLEAN.rstrip(), [1, 2, 3]),
        (BOM + CLEAN.replace(b"\n", b"\r\n"), [1, 2, 3]),
        (CLEAN.replace(b"\n", b"\r"), [1, 2, 3]),
        (b"\n" + CLEAN.replace(b"\n", b" \n\t\n"), [2, 4, 6]),
        (CLEAN.replace(b"\n", b"\n" + BOM), [1, 2, 3]),
    ],
    ids=["clean", "no last newline", "windows", "old mac", "blank lines", "joined files"],
)
async def test_a_file_reads_the_same_however_it_was_saved(content, numbers, chunk_bytes):
    lines = await read(content, chunk_bytes)
    assert [(line.custom_id, json.loads(line.encoded)["body"]) for line in lines] == [
        (one["custom_id"], one["body"]) for one in REQUESTS
    ]
    assert [line.number for line in lines] == numbers


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
async def test_a_file_that_is_not_utf_8_is_told_so(encoding):
    first, *_ = await read(jsonl([request(1, prompt="Café")]).decode().encode(encoding))
    assert first.error()["message"].startswith("Line 1: ")
    assert "UTF-8" in first.cause


@pytest.mark.parametrize(
    ("bad", "code", "custom_id"),
    [
        (b'{"custom_id": "2", "body": \n', "invalid_json", None),
        (b"[1]\n", "invalid_json", None),
        (b"[" * 100_000 + b"\n", "invalid_json", None),
        (b"x" * (MAX_BODY_BYTES + (3 << 20)) + b"\n", "line_too_long", None),
        (jsonl([request(2, unknown=[0] * 500_000)]), "line_too_long", None),
        (jsonl([request(2, unknown=[[]] * 70_000)]), "line_too_long", None),
        (jsonl([request(2) | {"custom_id": 2}]), "invalid_custom_id", None),
        (jsonl([request(1)]), "duplicate_custom_id", None),
        (jsonl([request(2) | {"method": "GET"}]), "invalid_request", "2"),
        (jsonl([request(2, url="/v1/embeddings")]), "invalid_request", "2"),
        (jsonl([request(2) | {"body": "Hi"}]), "invalid_request", "2"),
        (jsonl([request(2, stream=True)]), "invalid_request", "2"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
async def test_a_bad_line_gives_its_number_and_spares_its_neighbours(bad, code, custom_id):
    before, line, after = await read(jsonl([request(1)]) + bad + jsonl([request(3)]))
    assert (line.number, line.code, line.custom_id) == (2, code, custom_id)
    assert (type(before), type(after), after.number) == (RequestLine, RequestLine, 3)
