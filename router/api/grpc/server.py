"""Opens the gRPC port."""

import contextlib
from collections.abc import AsyncIterator

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from hotstage.net import host_and_port
from hotstage.router.api.grpc.health import HealthService
from hotstage.router.api.grpc.inference import SERVICE, InferenceService
from hotstage.router.api.grpc.receiving import add_service
from hotstage.router.api.grpc.reflection import ReflectionService
from hotstage.router.api.json_body import MAX_BODY_BYTES
from hotstage.router.runtime.embeddings import Embeddings
from hotstage.router.runtime.service import Router

MAX_PENDING_CALLS = 50_000
OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
    # By default it widens its windows until it takes megabytes of each call that nobody reads.
    ("grpc.http2.bdp_probe", 0),
    # By default gRPC cancels part of a burst of over 1,000, with no cause and no time to retry.
    ("grpc.server.max_pending_requests", MAX_PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", MAX_PENDING_CALLS),
    # By default it hangs up on a caller that pings more often than every five minutes.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.keepalive_permit_without_calls", 1),
]


@contextlib.asynccontextmanager
async def grpc_server(router: Router, embeddings: Embeddings) -> AsyncIterator[None]:
    server = grpc.aio.server(options=OPTIONS)
    health = health_pb2.DESCRIPTOR.services_by_name["Health"]
    reflection = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
    names = [service.full_name for service in (SERVICE, health, reflection)]
    add_service(server, SERVICE, InferenceService(router, embeddings))
    add_service(server, health, HealthService(router))
    add_service(server, reflection, ReflectionService(names))

    address = host_and_port(router.settings.host, router.settings.grpc_port)
    if tls := router.settings.tls:
        pair = (tls.key.read_bytes(), tls.certificate.read_bytes())
        server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
    else:
        server.add_insecure_port(address)
    await server.start()
    try:
        yield
    finally:
        await server.stop(grace=1)
