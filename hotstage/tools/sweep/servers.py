"""Connects to a server, and learns its model, routes and chat template before it is measured."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from hotstage.client import RefusedError, base_url
from hotstage.config.policy.access import KEY_VARIABLE
from hotstage.config.policy.document import printable
from hotstage.config.policy.types import DECODE
from hotstage.errors import SetupError
from hotstage.tools.load.calls import Call
from hotstage.tools.load.generator import Run
from hotstage.tools.load.http import HttpServer
from hotstage.tools.load.rpc import SCHEMES, GrpcServer
from hotstage.tools.load.server import ServerClient, UnreachableError
from hotstage.tools.sweep.options import SweepOptions


@dataclass(frozen=True, slots=True, kw_only=True)
class Subject:
    server: ServerClient
    url: str
    model: str
    status: dict[str, Any]  # Empty unless it is Hotstage.

    @property
    def decoders(self) -> int | None:
        roles = [worker["role"] for worker in self.status.get("workers", ())]
        return roles.count(DECODE) or len(roles) or None


def connect(typed_url: str, options: SweepOptions) -> AbstractAsyncContextManager[Subject]:
    url = base_url(typed_url, more_schemes=SCHEMES)
    return _over_grpc(url, options) if urlsplit(url).scheme in SCHEMES else _over_http(url, options)


@asynccontextmanager
async def _over_grpc(url: str, options: SweepOptions) -> AsyncIterator[Subject]:
    async with GrpcServer(url) as server:
        server.model = options.model
        yield Subject(server=server, url=url, model=options.model or "", status={})


@asynccontextmanager
async def _over_http(url: str, options: SweepOptions) -> AsyncIterator[Subject]:
    async with HttpServer(url) as server:
        try:
            server.model = options.model or await server.first_model()
        except (RefusedError, UnreachableError) as error:
            raise unusable(url, str(error)) from None
        status = await server.status() or {}
        server.routes = [route["name"] for route in status.get("routes", ())]
        server.batch_fields = options.backlog_fields
        if status and options.route not in server.routes:
            known = ", ".join(server.routes)
            raise SetupError(f"{url} has no route {options.route}. Give --route: {known}.")
        yield Subject(server=server, url=url, model=server.model, status=status)


async def measure_template(subject: Subject, route: str, timeout_s: float) -> None:
    """Sends one word, to learn what the chat template adds and that the server answers."""
    call = Call(at_s=0, prompt_tokens=1, output_tokens=2, route=route)
    try:
        reply = await asyncio.wait_for(Run(subject.server).ask(call), timeout_s)
    except TimeoutError:
        raise unusable(subject.url, f"no answer came in {timeout_s:.0f} s") from None
    if not reply.is_served:
        raise unusable(subject.url, reply.error)
    subject.server.template_tokens = reply.prompt_tokens - 1


def unusable(url: str, cause: str) -> SetupError:
    return SetupError(
        printable(
            f"Cannot sweep {url} ({cause}). Check that it is running and idle, and check --url, "
            f"--model and {KEY_VARIABLE}. For prompts that are too long, give --scale-lengths."
        )
    )
