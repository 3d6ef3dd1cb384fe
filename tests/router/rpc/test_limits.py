"""Where gRPC's own defaults would drop a call before Hotstage could answer it."""

import asyncio

import grpc

from hotstage.protos.inference_pb2 import DetokenizeRequest, GenerateRequest
from hotstage.protos.inference_pb2_grpc import InferenceStub

PING_EVERY_SECOND = [("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)]


async def test_no_call_of_a_burst_is_cancelled(cluster):
    calls = [cluster.grpc.Detokenize(DetokenizeRequest(tokens=[40])) for _ in range(4000)]
    assert {await call.code() for call in calls} == {grpc.StatusCode.OK}


async def test_a_caller_may_ping_while_it_waits(cluster):
    async with grpc.aio.insecure_channel(cluster.grpc_address, PING_EVERY_SECOND) as channel:
        cluster.engines["prefill"].gate.clear()
        call = InferenceStub(channel).Generate(GenerateRequest(prompt="Hi", max_tokens=1))
        await asyncio.sleep(6)
        cluster.engines["prefill"].gate.set()
        assert await call.code() == grpc.StatusCode.OK
