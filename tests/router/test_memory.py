"""What callers can make the router hold is bounded, over HTTP, over gRPC or in a batch."""

import asyncio
import contextlib
import json
import socket

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from hotstage.protos.inference_pb2 import (
    DetokenizeRequest,
    GenerateRequest,
    Message,
    TokenizeRequest,
)
from hotstage.router.api.grpc import receiving
from hotstage.router.api.grpc.health import MAX_WATCHES
from hotstage.router.api.grpc.receiving import MAX_TENANT_READS
from hotstage.router.api.grpc.wire import count_values
from hotstage.router.api.http import connection, waiting
from hotstage.router.api.json_body import OBJECT_VALUES
from hotstage.router.runtime import memory
from tests.support.api import COMPLETE
from tests.support.batches import finish, ids, jsonl, request, sdk, submit
from tests.support.local import until

SMALL = {"prompt": "Hi", "max_tokens": 2}
LARGE = SMALL | {"unknown": "x" * 600_000}
GET = b"GET /health HTTP/1.1\r\n"
CHUNKED = b"POST /v1/completions HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(memory, "TENANT_BYTES", 1 << 20)
    monkeypatch.setattr(memory, "BUDGET_BYTES", 2 << 20)


@contextlib.asynccontextmanager
async def sending(cluster, data):
    client = socket.create_connection(("127.0.0.1", cluster.router.settings.port))
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    reader, writer = await asyncio.open_connection(sock=client)
    writer.write(data)
    try:
        yield reader
    finally:
        writer.transport.abort()


def unfinished_body(tenant):
    head = f"POST {COMPLETE} HTTP/1.1\r\nx-tenant: {tenant}\r\ncontent-length: 2000000\r\n\r\n"
    return head.encode() + b" " * 1_000_000


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (GET + b"a: " + b"x" * 30_000 + b"\r\nconnection: close\r\n\r\n", 200),
        (GET + b"a: " + b"x" * 33_000 + b"\r\n\r\n", 431),
        (GET + b"a: " + b"x" * 1_000_000, 431),
        (GET + b"a: b\r\n" * 200, 431),
        (b"GET /" + b"x" * 100_000, 431),
    ],
    ids=["within", "just over", "endless", "many", "url"],
)
async def test_headers_are_refused_before_they_end(cluster, data, status):
    async with sending(cluster, data) as reader:
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    assert int(head.split()[1]) == status
    assert ("error" in json.loads(body)) == (status != 200)


@pytest.mark.parametrize(
    "data",
    [CHUNKED + b"0\r\na: " + b"x" * 100_000, (GET + b"\r\n") * 1000],
    ids=["trailers", "pipelined requests"],
)
async def test_a_connection_that_piles_up_anything_else_is_closed(cluster, data):
    async with sending(cluster, data) as reader, asyncio.timeout(30):
        assert (await reader.read()).count(b" 200 ") < 20


async def test_unfinished_bodies_fill_only_their_tenants_share(cluster, small_budget):
    async def status_for(tenant, body):
        return (await cluster.post(COMPLETE, body, headers={"x-tenant": tenant}))[0]

    memory = cluster.router.memory
    async with sending(cluster, unfinished_body("heavy")):
        await until(lambda: memory.total > 900_000)
        assert (await status_for("heavy", LARGE), await status_for("heavy", SMALL)) == (429, 200)
        call = cluster.grpc.Generate(
            GenerateRequest(prompt="x" * 600_000), metadata=[("x-tenant", "heavy")]
        )
        assert await call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert await status_for("other", LARGE) == 200
        async with sending(cluster, unfinished_body("second")):
            await until(lambda: memory.total > 1_800_000)
            assert (await status_for("third", LARGE), await status_for("third", SMALL)) == (
                429,
                200,
            )


async def is_closed(reader):
    with contextlib.suppress(ConnectionResetError):
        async with asyncio.timeout(30):
            return await reader.read() == b""
    return True


@pytest.mark.parametrize("unfinished", [GET + b"a: ", CHUNKED + b"ffff\r\n"], ids=["head", "body"])
async def test_small_unfinished_requests_are_closed_oldest_first(cluster, monkeypatch, unfinished):
    monkeypatch.setattr(waiting, "MAX_WAITING_BYTES", 200_000)
    async with contextlib.AsyncExitStack() as stack:
        silent = [
            await stack.enter_async_context(sending(cluster, unfinished + b"x" * 30_000))
            for _ in range(10)
        ]
        assert await is_closed(silent[0])
        assert (await cluster.post(COMPLETE, SMALL))[0] == 200
        assert (silent[-1].at_eof(), silent[-1].exception()) == (False, None)


async def test_a_new_connection_displaces_a_silent_one_but_no_busy_one(cluster, monkeypatch):
    monkeypatch.setattr(connection, "MAX_CONNECTIONS", 1)
    cluster.engines["prefill"].gate.clear()
    async with sending(cluster, b"") as silent:
        busy = asyncio.create_task(cluster.post(COMPLETE, SMALL))
        assert await is_closed(silent)
    await until(lambda: cluster.engines["prefill"].submitted)
    for _ in range(3):
        async with sending(cluster, b"") as refused:
            assert b" 503 " in await refused.readline()
    cluster.engines["prefill"].gate.set()
    assert (await busy)[0] == 200


async def test_the_lines_of_a_batch_wait_for_room(cluster, small_budget):
    client = sdk(cluster)
    batch = await submit(client, jsonl(request(n, unknown=LARGE["unknown"]) for n in range(2)))
    _, output, errors = await finish(client, batch)
    assert (ids(output), errors) == ([0, 1], [])


@pytest.fixture
async def download(cluster):
    """A request for a file that no socket's buffer can hold."""
    file = await sdk(cluster).files.create(file=("f", bytes(24 << 20)), purpose="batch")
    return f"GET /v1/files/{file.id}/content HTTP/1.1\r\nauthorization: Bearer none\r\n\r\n"


async def test_downloads_that_begin_together_share_one_budget(cluster, download, small_budget):
    async with contextlib.AsyncExitStack() as stack:
        starts = (stack.enter_async_context(sending(cluster, download.encode())) for _ in range(4))
        statuses = [(await one.readline()).split()[1] for one in await asyncio.gather(*starts)]
    assert sorted(statuses) == [b"200", b"429", b"429", b"429"]


async def test_a_tenant_that_leaves_large_replies_unread_must_wait(
    cluster, download, small_budget, monkeypatch
):
    memory = cluster.router.memory
    # Like any other reply, the download is then counted only once it exists.
    monkeypatch.setattr("hotstage.router.api.batches.files_http.CHUNK_BYTES", 0)
    async with contextlib.AsyncExitStack() as unread:
        for count in range(1, 4):
            await unread.enter_async_context(sending(cluster, download.encode()))
            await until(lambda count=count: memory.total > count * 400_000)
        its_key = {"authorization": "Bearer none"}
        assert (await cluster.post(COMPLETE, SMALL, headers=its_key))[0] == 429
        assert (await cluster.post(COMPLETE, SMALL))[0] == 200


async def test_a_message_with_too_many_items_is_not_built(cluster):
    generate = cluster.channel.unary_unary("/hotstage.v1.Inference/Generate")
    empty_messages = GenerateRequest(messages=[Message()]).SerializeToString() * 100_000
    many_ids = GenerateRequest(prompt_ids=[1] * 600_000).SerializeToString()
    for encoded in (empty_messages, many_ids):
        assert await generate(encoded).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    for broken in (b"\xff", b"\xff" * 100_000):
        assert await generate(broken).code() == grpc.StatusCode.INVALID_ARGUMENT


def test_values_are_counted_at_every_depth():
    message = Message(content="a, b", tool_calls=[{"name": "f"}])
    sent = GenerateRequest(messages=[message], prompt_ids=[1, 300, 70_000], temperature=0.5, n=2)
    counted = count_values(memoryview(sent.SerializeToString()), sent.DESCRIPTOR, most=1000)
    assert counted == 7 + 3 + 4 * OBJECT_VALUES  # Fields, ids, and messages and strings.


async def test_calls_that_send_nothing_hold_up_only_their_own_tenant(cluster):
    silent = cluster.channel.stream_unary("/hotstage.v1.Inference/Detokenize")
    calls = [silent(metadata=[("x-tenant", "heavy")]) for _ in range(3 * MAX_TENANT_READS)]
    for call in calls:
        await call.wait_for_connection()
    assert (await cluster.grpc.Detokenize(DetokenizeRequest(tokens=[40]), timeout=30)).prompt
    for call in calls:
        call.cancel()


async def test_calls_that_send_nothing_never_hold_up_a_health_check(cluster, monkeypatch):
    monkeypatch.setattr(receiving, "KEYLESS_TIMEOUT_S", 600)
    silent = cluster.channel.stream_unary("/grpc.health.v1.Health/Check")
    calls = [silent() for _ in range(receiving.MAX_KEYLESS_READS)]
    for call in calls:
        await call.wait_for_connection()
    health = await HealthStub(cluster.channel).Check(HealthCheckRequest(), timeout=30)
    assert health.status == HealthCheckResponse.SERVING
    for call in calls:
        call.cancel()


async def test_watchers_of_health_are_bounded(cluster):
    health = HealthStub(cluster.channel)
    watches = [health.Watch(HealthCheckRequest()) for _ in range(MAX_WATCHES)]
    await asyncio.gather(*(watch.read() for watch in watches))
    assert await health.Watch(HealthCheckRequest()).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    for watch in watches:
        watch.cancel()


async def test_a_grpc_reply_stays_in_the_budget_until_it_is_read(cluster):
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    async with grpc.aio.insecure_channel(cluster.grpc_address, small_window) as channel:
        tokenize = channel.unary_stream("/hotstage.v1.Inference/Tokenize")
        call = tokenize(TokenizeRequest(prompt="x" * 200_000).SerializeToString())
        await call.initial_metadata()
        await cluster.post(COMPLETE, SMALL)
        assert cluster.router.memory.total > 100_000
        assert len(await call.read()) > 200_000
        await until(lambda: not cluster.router.memory.total)
