import asyncio
import shutil

import aiohttp
import openai
import pytest

from hotstage.router.api.batches import upload
from tests.support import openai_spec
from tests.support.batches import finish, jsonl, request, sdk, submit
from tests.support.timed import policy

CONTENT = bytes(range(256)) * 10_000


async def test_files_are_kept_listed_and_deleted_as_openai_does(cluster):
    client = sdk(cluster)
    expiry = {"anchor": "created_at", "seconds": 3600}
    first = await client.files.create(
        file=("../é <b>.jsonl", CONTENT), purpose="batch", expires_after=expiry
    )
    others = [await client.files.create(file=("x", b""), purpose="user_data") for _ in range(4)]
    assert (first.filename, first.bytes) == ("../é <b>.jsonl", len(CONTENT))
    assert first.expires_at == first.created_at + 3600
    assert await client.files.wait_for_processing(first.id) == first
    assert (await client.files.content(first.id)).content == CONTENT
    assert (await client.files.content(others[0].id)).content == b""

    assert [file async for file in client.files.list(limit=2, order="asc")] == [first, *others]
    assert [file async for file in client.files.list(limit=3)] == [*others[::-1], first]
    assert [file async for file in client.files.list(purpose="batch")] == [first]
    openai_spec.check("ListFilesResponse", await cluster.get("/v1/files"))
    openai_spec.check("ListFilesResponse", (await client.files.list()).to_dict())

    openai_spec.check("DeleteFileResponse", (await client.files.delete(first.id)).to_dict())
    for call in (client.files.retrieve, client.files.content, client.files.delete):
        with pytest.raises(openai.NotFoundError, match="you have no file"):
            await call(first.id)


async def test_a_file_keeps_any_purpose_that_an_upload_may_have(cluster):
    for purpose in ("batch", "assistants", "fine-tune", "vision", "user_data", "evals"):
        file = await sdk(cluster).files.create(file=("x", b""), purpose=purpose)
        assert file.purpose == purpose


def form(**fields):
    data = aiohttp.FormData(default_to_multipart=True)
    for name, value in fields.items():
        data.add_field(name, value, filename="f" if isinstance(value, bytes) else None)
    return {"data": data}


async def test_a_bad_upload_is_refused_with_its_cause_and_leaves_nothing(cluster, monkeypatch):
    async def endless():
        yield b'--x\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n'
        yield bytes(20_000)

    monkeypatch.setattr(upload, "MAX_UPLOAD_BYTES", 10_000)
    multipart = {"content-type": "multipart/form-data; boundary=x"}
    for options, status, cause in [
        ({"json": {"purpose": "batch"}}, 400, "not multipart/form-data"),
        (form(purpose="batch"), 400, "file: is missing"),
        (form(file=b"x"), 400, "purpose: "),
        (form(file=b"x", purpose="batch_output"), 400, "purpose: "),
        (form(file=b"x", other=b"x", purpose="batch"), 400, "cannot be read"),
        ({"data": b"nonsense", "headers": multipart}, 400, "cannot be read"),
        (form(file=bytes(20_000), purpose="batch"), 413, "Split it"),
        ({"data": endless(), "headers": multipart}, 413, "Split it"),
    ]:
        async with cluster.http.post("/v1/files", **options) as response:
            assert response.status == status
            assert cause in (await response.json())["error"]["message"]
    assert (await cluster.get("/v1/files"))["data"] == []


async def test_an_upload_that_stalls_or_is_cut_short_is_not_kept(cluster, monkeypatch):
    monkeypatch.setattr(upload, "SILENCE_LIMIT_S", 0.05)
    start = (
        b'--x\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
        b'--x\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\nThe first half'
    )
    for promised_bytes, status in [(len(start) + 100, b"408"), (len(start), b"400")]:
        reader, writer = await asyncio.open_connection("127.0.0.1", cluster.router.settings.port)
        writer.write(
            b"POST /v1/files HTTP/1.1\r\ncontent-type: multipart/form-data; boundary=x\r\n"
            b"content-length: %d\r\n\r\n%s" % (promised_bytes, start)
        )
        assert (await reader.readline()).split()[1] == status
        writer.close()
    assert (await cluster.get("/v1/files"))["data"] == []


async def test_one_tenants_slow_uploads_leave_places_for_others(cluster):
    writers = []
    for _ in range(upload.MAX_TENANT_UPLOADS):
        reader, writer = await asyncio.open_connection("127.0.0.1", cluster.router.settings.port)
        writer.write(
            b"POST /v1/files HTTP/1.1\r\ncontent-type: multipart/form-data; boundary=x\r\n"
            b"x-tenant: slow\r\nexpect: 100-continue\r\ncontent-length: 1000\r\n\r\n"
        )
        assert b" 100 " in await reader.readline()
        writers.append(writer)
    for tenant, status in [("slow", 429), ("other", 200)]:
        options = form(file=b"x", purpose="batch") | {"headers": {"x-tenant": tenant}}
        async with cluster.http.post("/v1/files", **options) as response:
            assert response.status == status
    for writer in writers:
        writer.close()


async def test_a_tenant_stores_no_more_than_its_quota(cluster):
    tenants = "tenants: {a: {api_keys: sk-a}, b: {api_keys: sk-b, max_storage: 2 MiB}}"
    cluster.router.apply_policy(policy(f"max_storage: 1MB\n{tenants}"))
    a, b = sdk(cluster, "sk-a"), sdk(cluster, "sk-b")
    sent = {"file": ("f", bytes(600_000)), "purpose": "batch"}
    first = await a.files.create(**sent)
    with pytest.raises(openai.APIStatusError, match="storage quota") as refusal:
        await a.files.create(**sent)
    assert refusal.value.status_code == 413
    assert [await b.files.create(**sent) for _ in range(2)]

    await a.files.delete(first.id)
    for _ in range(4):  # Even an empty file takes some of it.
        await a.files.create(file=("f", b""), purpose="batch")
    with pytest.raises(openai.APIStatusError, match="storage quota"):
        await a.files.create(file=("f", b""), purpose="batch")


async def test_a_batch_that_outgrows_the_quota_ends_with_what_it_has(cluster):
    cluster.router.apply_policy(policy("{max_storage: 258kB, classes: {batch: {max_requests: 2}}}"))
    client = sdk(cluster)
    batch, output, _ = await finish(client, await submit(client, jsonl(map(request, range(20)))))
    assert (batch.status, batch.errors.data[0].code) == ("failed", "storage_quota_exceeded")
    assert 0 < len(output) == batch.request_counts.completed < 20


async def test_an_upload_never_takes_the_last_of_a_disk(cluster, monkeypatch):
    usage = shutil.disk_usage("/")._replace(total=100 << 30, free=(1 << 30) + 1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(openai.InternalServerError, match="The store is full"):
        await sdk(cluster).files.create(file=("f", bytes(2000)), purpose="batch")
