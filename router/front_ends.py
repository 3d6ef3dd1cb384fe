"""Opens the router's two ports, and the store and the batches behind them.

The ports are the replica's own, not Serve's proxy: that would cost each token many times the CPU,
and its gRPC side ignores the host setting.
"""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from hotstage.net import listen
from hotstage.router.batches.files_http import file_routes
from hotstage.router.batches.http import batch_routes
from hotstage.router.batches.runner import BatchRunner
from hotstage.router.connection import Connection
from hotstage.router.embeddings.batcher import Encode
from hotstage.router.embeddings.http import embedding_routes
from hotstage.router.embeddings.service import Embeddings
from hotstage.router.http import build_app
from hotstage.router.loop import Router
from hotstage.router.rpc.server import grpc_server
from hotstage.settings import ClusterSettings
from hotstage.store.open import Store, open_store


class _GuestServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process and its signals belong to whoever hosts the router.


@contextlib.asynccontextmanager
async def open_front_ends(
    router: Router, encode: Encode | None = None
) -> AsyncIterator[list[asyncio.Task[None]]]:
    """Yields the tasks that serve, which end early only if they fail."""
    embeddings = Embeddings(router, encode)
    async with _store(router.settings) as store:
        runner = BatchRunner(router, embeddings, store)
        more_routes = [
            embedding_routes(embeddings),
            file_routes(store),
            batch_routes(router, embeddings, store, runner),
        ]
        async with (
            runner.running() as batches,
            grpc_server(router, embeddings),
            _http_server(build_app(router, more_routes), router.settings) as http,
        ):
            yield [batches, http]


@contextlib.asynccontextmanager
async def _store(settings: ClusterSettings) -> AsyncIterator[Store]:
    with contextlib.ExitStack() as stack:
        folder = settings.store_folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        async with open_store(settings.policy.store, folder) as store:
            yield store


@contextlib.asynccontextmanager
async def _http_server(
    app: FastAPI, settings: ClusterSettings
) -> AsyncIterator[asyncio.Task[None]]:
    config = uvicorn.Config(
        app,
        http=Connection,
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=75,  # Longer than clients keep an idle connection, so they close first.
        timeout_graceful_shutdown=1,
        ssl_certfile=settings.tls.certificate if settings.tls else None,
        ssl_keyfile=settings.tls.key if settings.tls else None,
    )
    server = _GuestServer(config)
    serving = asyncio.create_task(server.serve(sockets=[listen(settings.host, settings.port)]))
    try:
        yield serving
    finally:
        server.should_exit = True
        await serving
