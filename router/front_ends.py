"""Opens the router's two ports.

They are the replica's own, not Serve's proxy: that would cost each token many times the CPU,
and its gRPC side ignores the host setting.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

import grpc
import uvicorn

from hotstage.net import host_and_port, listen
from hotstage.protos.inference_pb2_grpc import add_InferenceServicer_to_server
from hotstage.router.embeddings.batcher import Encode
from hotstage.router.grpc_service import InferenceService
from hotstage.router.http import build_app
from hotstage.router.loop import Router
from hotstage.router.schemas.base import MAX_BODY_BYTES
from hotstage.router.sse import StreamingProtocol

GRPC_OPTIONS = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_BODY_BYTES)]


class _GuestServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process and its signals belong to whoever hosts the router.


@contextlib.asynccontextmanager
async def open_front_ends(
    router: Router, encode: Encode | None = None
) -> AsyncIterator[asyncio.Task[None]]:
    """Yields the HTTP server's task, which ends early only if that server fails."""
    host, port, grpc_port = router.settings.host, router.settings.port, router.settings.grpc_port
    grpc_server = grpc.aio.server(options=GRPC_OPTIONS)
    add_InferenceServicer_to_server(InferenceService(router), grpc_server)
    grpc_server.add_insecure_port(host_and_port(host, grpc_port))
    await grpc_server.start()

    config = uvicorn.Config(
        build_app(router),
        http=StreamingProtocol,
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=75,  # Longer than clients keep an idle connection, so they close first.
        timeout_graceful_shutdown=1,
    )
    http_server = _GuestServer(config)
    serving = asyncio.create_task(http_server.serve(sockets=[listen(host, port)]))
    try:
        yield serving
    finally:
        http_server.should_exit = True
        await grpc_server.stop(grace=None)
        await serving
