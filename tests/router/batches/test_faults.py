"""Each line comes back once, whatever becomes of the store, the router or the workers."""

import contextlib
from pathlib import Path

import openai
import pytest

from hotstage.store.batches import CLAIM_S
from hotstage.store.folder import FolderContents
from tests.support.batches import COMPLETE, finish, half_done, ids, jsonl, request, sdk
from tests.support.local import local_cluster, until
from tests.support.stores import free_port, redis_server


def on_redis(tiny, folder, url):
    (folder / "policy.yaml").write_text(f"store: {url}")
    return local_cluster(tiny, config=folder / "policy.yaml")


async def test_a_second_router_takes_over_only_the_lines_that_the_first_left(tiny, tmp_path, clock):
    async with contextlib.AsyncExitStack() as stack:
        url = stack.enter_context(redis_server(tmp_path))
        async with on_redis(tiny, tmp_path, url) as first:
            batch = await half_done(first, sdk(first))
            second = await stack.enter_async_context(on_redis(tiny, tmp_path, url))
            assert await sdk(second).batches.retrieve(batch.id) == batch
            assert second.engines["prefill"].submitted == 0
            await first.close_front_ends()
            first.engines["decode"].gate.set()

        clock.ahead_s = CLAIM_S
        batch, output, errors = await finish(sdk(second), batch)
        assert (batch.status, ids(output), errors) == ("completed", list(range(6)), [])
        assert b'completion_seconds_count{route="batch"} 3.0' in second.router.metrics.render()


async def test_chat_goes_on_while_the_store_is_down_and_batches_resume(tiny, tmp_path, caplog):
    port = free_port()
    async with contextlib.AsyncExitStack() as stack:
        with redis_server(tmp_path, port) as url:
            cluster = await stack.enter_async_context(on_redis(tiny, tmp_path, url))
            client = sdk(cluster)
            batch = await half_done(cluster, client)

        cluster.engines["decode"].gate.set()
        assert (await cluster.post(COMPLETE, {"prompt": "Hi", "max_tokens": 3}))[0] == 200
        with pytest.raises(openai.InternalServerError) as refusal:
            await client.batches.retrieve(batch.id)
        assert refusal.value.status_code == 503
        assert str(port) not in refusal.value.message
        await until(lambda: "Batches are held up" in caplog.text and cluster.holds_nothing())
        assert "SECRET" not in caplog.text

        with redis_server(tmp_path, port):
            batch, output, errors = await finish(client, batch)
    assert (batch.status, ids(output), errors) == ("completed", list(range(6)), [])


def create_on_a_full_disk(contents, file_id):
    return Path("/dev/full").open("wb")


async def test_a_full_disk_refuses_an_upload_and_holds_up_a_batch(cluster, monkeypatch, caplog):
    client = sdk(cluster)
    batch = await half_done(cluster, client)
    with monkeypatch.context() as disk:
        disk.setattr(FolderContents, "_create", create_on_a_full_disk)
        with pytest.raises(openai.InternalServerError) as refusal:
            await client.files.create(file=("f", jsonl([request(1)])), purpose="batch")
        assert refusal.value.status_code == 503
        cluster.engines["decode"].gate.set()
        await until(lambda: "Batches are held up" in caplog.text)
        assert "No space left on device" in caplog.text
        assert [file.id async for file in client.files.list()] == [batch.input_file_id]
    batch, output, errors = await finish(client, batch)
    assert (batch.status, ids(output), errors) == ("completed", list(range(6)), [])


async def test_a_batch_outlives_a_worker_and_its_deleted_input(cluster):
    client = sdk(cluster)
    batch = await half_done(cluster, client)
    await client.files.delete(batch.input_file_id)
    cluster.engines["decode"].fault = RuntimeError("The kernel crashed.")
    cluster.engines["decode"].gate.set()
    batch, output, errors = await finish(client, batch)
    assert (batch.status, ids(output), errors) == ("completed", list(range(6)), [])


async def test_a_batch_whose_input_was_lost_fails_and_says_so(tiny, tmp_path):
    async with local_cluster(tiny, files_dir=tmp_path) as cluster:
        client = sdk(cluster)
        file = await client.files.create(file=("f", jsonl([request(1)])), purpose="batch")
        (tmp_path / file.id).unlink()
        with pytest.raises(openai.NotFoundError, match="Upload it again"):
            await client.files.content(file.id)
        batch = await client.batches.create(
            input_file_id=file.id, endpoint=COMPLETE, completion_window="24h"
        )
        batch, _, _ = await finish(client, batch)
        assert (batch.status, batch.errors.data[0].code) == ("failed", "lost_file")
