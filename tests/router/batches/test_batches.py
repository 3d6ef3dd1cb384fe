"""Batches through the openai SDK, on real workers."""

import asyncio
import json
import math
from dataclasses import replace

import openai
import pytest

from hotstage.router.api.batches import answers, stages
from hotstage.router.api.batches.answers import line_target_s
from hotstage.store.records import StoredBatch
from tests.support import openai_spec
from tests.support.batches import (
    COMPLETE,
    finish,
    half_done,
    ids,
    jsonl,
    request,
    sdk,
    submit,
)
from tests.support.local import local_cluster, until
from tests.support.timed import policy

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("endpoint", "schema", "body"),
    [
        (COMPLETE, "CreateCompletionResponse", {"prompt": "Hi", "max_tokens": 9, "logprobs": 1}),
        (CHAT, "CreateChatCompletionResponse", {"messages": HELLO, "max_tokens": 9, "stop": None}),
    ],
)
async def test_a_line_is_answered_as_the_same_call_is(cluster, endpoint, schema, body):
    client = sdk(cluster)
    requests = [request(seed, endpoint, **body, seed=seed) for seed in range(5)]
    created = await submit(client, jsonl(requests), endpoint, metadata={"run": "é"})
    batch, output, errors = await finish(client, created)

    for stage in (created, batch):
        openai_spec.check("Batch", stage.to_dict())
    assert (created.status, batch.status, errors) == ("validating", "completed", [])
    assert batch.request_counts.to_dict() == {"total": 5, "completed": 5, "failed": 0}
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert (batch.expires_at - batch.created_at, batch.metadata) == (24 * 3600, {"run": "é"})
    assert (await client.files.retrieve(batch.output_file_id)).purpose == "batch_output"
    metrics = cluster.router.metrics.render()
    assert b'traffic_class="batch"' in metrics
    assert b'_count{route="interactive"}' not in metrics

    total_tokens = 0
    for sent, row in zip(requests, output, strict=True):
        _, direct = await cluster.post(endpoint, sent["body"])
        response = row["response"]
        openai_spec.check(schema, response["body"])
        assert (row["custom_id"], row["error"]) == (sent["custom_id"], None)
        assert (response["status_code"], response["body"]["choices"]) == (200, direct["choices"])
        total_tokens += direct["usage"]["total_tokens"]
    assert batch.usage.total_tokens == total_tokens


async def test_bad_lines_go_to_the_error_file_with_their_numbers(cluster):
    content = b"\n{oops\n" + jsonl(
        [
            request(3, temperature=math.nan),
            request(4, prompt="x" * 600),
            request(5, model="another"),
            request(6, prompt=""),
            request(7, max_tokens=1),
            request(7),
        ]
    )
    client = sdk(cluster)
    batch, (good,), errors = await finish(client, await submit(client, content))

    assert (batch.status, batch.request_counts.failed) == ("completed", 6)
    assert good["response"]["body"]["choices"][0]["finish_reason"] == "length"
    assert good["response"]["body"]["usage"]["completion_tokens"] == 1
    assert [
        (row["error"]["line"], row["custom_id"], row["response"] and row["response"]["status_code"])
        for row in errors
    ] == [
        (2, None, None),
        (3, "3", 400),
        (4, "4", 400),
        (5, "5", 404),
        (6, "6", 400),
        (8, None, None),
    ]
    assert errors[2]["response"]["body"]["error"]["code"] == "context_length_exceeded"
    assert errors[1]["error"]["message"].startswith("Line 3: temperature: ")


async def test_a_file_with_no_good_line_or_too_many_fails_whole(cluster, monkeypatch):
    monkeypatch.setattr(stages, "MAX_LINES", 2)
    client = sdk(cluster)
    for content, code in [
        (b"\r\n", "empty_file"),
        (jsonl([request(1)]).decode().encode("utf-16"), "invalid_encoding"),
        (jsonl(map(request, range(3))), "too_many_lines"),
    ]:
        batch, output, errors = await finish(client, await submit(client, content))
        openai_spec.check("Batch", batch.to_dict())
        assert (batch.status, batch.errors.data[0].code) == ("failed", code)
        assert output == errors == []
    listed = [batch.errors.data[0].code async for batch in client.batches.list(limit=2)]
    assert listed == ["too_many_lines", "invalid_encoding", "empty_file"]
    openai_spec.check("ListBatchesResponse", (await client.batches.list()).to_dict())


async def test_a_bad_batch_is_refused_with_the_field(cluster):
    client = sdk(cluster)
    good = await client.files.create(file=("f", b"x"), purpose="batch")
    other = await client.files.create(file=("f", b"x"), purpose="vision")
    fields = {"input_file_id": good.id, "endpoint": COMPLETE, "completion_window": "24h"}
    for change, status, param in [
        ({"input_file_id": "file-none"}, 404, "input_file_id"),
        ({"input_file_id": other.id}, 400, "input_file_id"),
        ({"endpoint": "/v1/videos"}, 400, "endpoint"),
        ({"endpoint": "/v1/embeddings"}, 404, "model"),
        ({"completion_window": "soon"}, 400, "completion_window"),
        ({"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, 400, "metadata"),
    ]:
        with pytest.raises(openai.APIStatusError) as refusal:
            await client.batches.create(**fields | change)
        assert (refusal.value.status_code, refusal.value.param) == (status, param)
    assert (await client.batches.list()).data == []


async def test_a_cancel_stops_the_work_and_keeps_what_has_finished(cluster):
    client = sdk(cluster)
    batch = await half_done(cluster, client)
    assert (await client.batches.cancel(batch.id)).status == "cancelling"
    batch, output, errors = await finish(client, batch)
    assert (batch.status, ids(output), errors) == ("cancelled", [0, 1, 2], [])
    assert not cluster.router.core.requests
    assert await client.batches.cancel(batch.id) == batch
    cluster.engines["decode"].gate.set()

    completed, _, _ = await finish(client, await submit(client, jsonl([request(1)])))
    with pytest.raises(openai.BadRequestError, match="completed already"):
        await client.batches.cancel(completed.id)


async def test_when_the_window_closes_the_rest_is_reported_as_expired(cluster, clock):
    client = sdk(cluster)
    batch = await half_done(cluster, client)
    clock.ahead_s = 24 * 3600
    batch, output, errors = await finish(client, batch)
    assert (batch.status, ids(output), ids(errors)) == ("expired", [0, 1, 2], [3, 4, 5])
    assert {(row["error"]["code"], row["response"]) for row in errors} == {("batch_expired", None)}
    assert not cluster.router.core.requests
    cluster.engines["decode"].gate.set()


async def test_a_batch_whose_window_is_closing_overtakes_an_earlier_one(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(answers, "PRESSING_S", 1)
    log = tmp_path / "requests.jsonl"
    async with local_cluster(tiny, state_dir=log.parent) as cluster:
        cluster.router.apply_policy(policy("classes: {batch: {batching: {max_batch_size: 1}}}"))
        client, entries = sdk(cluster), cluster.router.core.requests
        cluster.engines["prefill"].gate.clear()
        relaxed = await submit(client, jsonl(request(n, max_tokens=1) for n in range(40)))
        await until(lambda: len(entries) == 40)
        # Being longer, it would otherwise go last.
        urgent = await submit(client, jsonl([request("x" * 20, max_tokens=1)]), window="1s")
        await until(lambda: len(entries) == 41)
        await asyncio.sleep(0.5)  # Half of its target.
        cluster.engines["prefill"].gate.set()
        await finish(client, relaxed)
        _, (row,), _ = await finish(client, urgent)

    ended = [json.loads(line)["id"] for line in log.read_text().splitlines()]
    assert ended.index(row["response"]["request_id"]) < 10


def test_a_lines_target_shrinks_with_the_time_left_and_grows_with_progress():
    names = ("id", "tenant", "route", "model", "endpoint", "input_file_id", "completion_window")
    batch = StoredBatch(**dict.fromkeys(names, ""), created_at=0, expires_at=10_000, total=1000)
    assert line_target_s(batch, lines_at_once=100, now=0) == 1000
    assert line_target_s(batch, lines_at_once=100, now=9000) == 100
    assert line_target_s(replace(batch, completed=900), lines_at_once=100, now=9000) == 1000
    assert line_target_s(batch, lines_at_once=100, now=9999) == 10


async def test_a_batch_larger_than_its_class_leaves_room_for_other_callers(cluster):
    routes = "routes: [{name: brief, max_output_tokens: 2}]"
    cluster.router.apply_policy(policy(f"classes: {{batch: {{max_requests: 8}}}}\n{routes}"))
    client, entries = sdk(cluster, path="/routes/brief"), cluster.router.core.requests
    cluster.engines["decode"].gate.clear()
    batch = await submit(client, jsonl(map(request, range(30))))
    await until(lambda: len(entries) == 4)
    flex = {"prompt": "Hi", "max_tokens": 1, "service_tier": "flex"}
    assert (await cluster.post(COMPLETE, flex))[0] == 200
    assert len(entries) == 4
    cluster.engines["decode"].gate.set()

    batch, output, _ = await finish(client, batch)
    assert (ids(output), batch.usage.output_tokens) == (list(range(30)), 60)


async def test_no_character_of_a_result_ends_its_line(cluster):
    client, custom_id = sdk(cluster), "a\x85b\u2028c\u2029"
    _, output, _ = await finish(client, await submit(client, jsonl([request(custom_id)])))
    assert [row["custom_id"] for row in output] == [custom_id]
