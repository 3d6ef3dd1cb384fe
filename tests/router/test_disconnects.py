"""A caller leaves at each stage, through each front end, over real sockets."""

import asyncio
import json
import socket
from dataclasses import replace

import grpc
import pytest

from hotstage.config.policy.types import Batching, Workers
from hotstage.protos.inference_pb2 import GenerateRequest
from hotstage.scheduler.sequence import Stage
from tests.support.local import local_cluster, until
from tests.support.scenarios import lanes

REQUEST = {"prompt": "x" * 300, "max_tokens": 200, "ignore_eos": True}


async def call(cluster, front_end, request=REQUEST):
    if front_end == "unary":
        return await cluster.grpc.Generate(GenerateRequest(**request))
    if front_end == "grpc":
        stream = cluster.grpc.GenerateStream(GenerateRequest(**request))
        try:
            return [response async for response in stream]
        finally:
            stream.cancel()  # Cancelling the task just as the headers arrive leaves the call open.
    body = request | {"stream": front_end == "stream"}
    async with cluster.http.post("/v1/completions", json=body) as response:
        return await response.read()


def stages(cluster, role):
    return [s.stage for s in cluster.workers[role].core.scheduler.sequences.values()]


@pytest.mark.parametrize("front_end", ["stream", "whole", "grpc", "unary"])
@pytest.mark.parametrize(
    ("held_back", "watched", "stage", "reads"),
    [
        ("prefill", "prefill", Stage.RUNNING, 0),
        ("prefill", "decode", Stage.PULLING, 1),
        ("decode", "decode", Stage.RUNNING, 0),
    ],
    ids=["prefilling", "in transfer", "decoding"],
)
async def test_leaving_stops_the_work_and_frees_both_pools(
    tiny, front_end, held_back, watched, stage, reads
):
    # With small chunks, the offer is still far off when the first step is held back.
    chunk_tokens = 32 if watched == "prefill" else 512
    async with local_cluster(tiny) as cluster:
        cluster.router.apply_policy(lanes(Batching(max_batch_tokens=chunk_tokens)))
        cluster.engines[held_back].gate.clear()
        caller = asyncio.create_task(call(cluster, front_end))
        await until(lambda: stages(cluster, watched) == [stage])
        assert len(cluster.workers["decode"].core.consumer.pulls) == reads

        caller.cancel()
        await until(lambda: not stages(cluster, "prefill") + stages(cluster, "decode"))
        submitted = [engine.submitted for engine in cluster.engines.values()]
        cluster.engines[held_back].gate.set()
        await until(cluster.holds_nothing)
        assert [engine.submitted for engine in cluster.engines.values()] == submitted
        assert b'outcome="cancelled"' in cluster.router.metrics.render()


@pytest.mark.parametrize("front_end", ["stream", "whole", "grpc"])
async def test_a_queued_request_is_never_started_once_its_caller_has_left(tiny, front_end):
    async with local_cluster(tiny, kv_blocks=32) as cluster:  # Room for one at a time.
        policy = lanes(Batching(max_batch_tokens=256))
        cluster.router.apply_policy(replace(policy, workers=Workers(prefix_cache="none")))
        cluster.engines["prefill"].gate.clear()
        ahead = asyncio.create_task(call(cluster, "whole"))
        await until(lambda: stages(cluster, "prefill"))
        queued = asyncio.create_task(call(cluster, front_end))
        await until(lambda: Stage.WAITING in stages(cluster, "prefill"))

        queued.cancel()
        await until(lambda: Stage.WAITING not in stages(cluster, "prefill"))
        cluster.engines["prefill"].gate.set()
        assert json.loads(await ahead)["usage"]["completion_tokens"] == 200
        assert cluster.engines["prefill"].submitted == 2


async def test_a_grpc_deadline_stops_the_work(cluster):
    cluster.engines["decode"].gate.clear()
    with pytest.raises(grpc.aio.AioRpcError, match="DEADLINE_EXCEEDED"):
        async for _ in cluster.grpc.GenerateStream(GenerateRequest(**REQUEST), timeout=0.5):
            pass
    await until(lambda: not cluster.router.core.requests)
    cluster.engines["decode"].gate.set()


async def test_a_caller_that_stops_reading_holds_nobody_up_and_later_gets_every_token(cluster):
    # A long model name makes each event large, so that the socket's buffers soon fill.
    object.__setattr__(cluster.router.settings, "served_name", "m" * 50_000)
    body = {"prompt": "Hi", "max_tokens": 500, "seed": 1, "ignore_eos": True}
    encoded = json.dumps(body | {"stream": True}).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nconnection: close\r\ncontent-length: {len(encoded)}"
    with socket.create_connection(("127.0.0.1", cluster.router.settings.port)) as sleepy:
        sleepy.sendall(f"{head}\r\n\r\n".encode() + encoded)
        _, neighbour = await cluster.post("/v1/completions", body)
        await until(cluster.holds_nothing)
        assert (
            b'hotstage_completion_seconds_count{route="interactive"} 2.0'
            in cluster.router.metrics.render()
        )
        received = await asyncio.to_thread(sleepy.makefile("rb").read)

    lines = [line for line in received.split(b"\n") if line.startswith(b"data: {")]
    texts = [json.loads(line.removeprefix(b"data: "))["choices"][0]["text"] for line in lines]
    assert "".join(texts) == neighbour["choices"][0]["text"]
