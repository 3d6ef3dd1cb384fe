"""A prefill and a decode process under the production router's core, with no Ray and no HTTP."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import torch

from hotstage.bench.gpu.processes import answering
from hotstage.engine.checkpoint import Checkpoint
from hotstage.engine.interface import EngineSettings
from hotstage.engine.load import load_engine
from hotstage.kv_transfer.layout import TransportChoice
from hotstage.net import Network
from hotstage.policy.types import DECODE, INTERACTIVE, PREFILL, Placement, Policy
from hotstage.protos.worker_pb2 import Sampling, Token
from hotstage.router.core import RouterCore
from hotstage.router.events import Ended, Event, Failed, Output, Send, Submitted, Warn
from hotstage.router.links import Links
from hotstage.router.request import Request
from hotstage.sim.toy import ToyText
from hotstage.worker.loop import Worker

Addresses = list[tuple[str, int]]
SECRET = b"random weights and random prompts, on loopback"


@dataclass(slots=True)
class Answer:
    sent_at: float = field(default_factory=time.monotonic)
    tokens: list[Token] = field(default_factory=list)
    times: list[float] = field(default_factory=list)


class Front:
    """Both pools' caller."""

    def __init__(self, placement: Placement) -> None:
        self._policy = Policy()
        self._tenant = secrets.token_hex(8)  # So it finds no other's prompts in the cache.
        self.core = RouterCore(self._policy, placement)
        self.links = Links(Network(SECRET), self._dispatch)
        self._open: dict[str, tuple[Answer, asyncio.Future[None]]] = {}

    async def ask(
        self,
        prompt_ids: list[int],
        max_tokens: int,
        sampling: Sampling | None = None,
        traffic_class: str = INTERACTIVE,
    ) -> Answer:
        answer, ended = Answer(), asyncio.get_running_loop().create_future()
        request = Request(
            id=secrets.token_hex(8),
            arrived_at=answer.sent_at,
            route=self._policy.class_route(traffic_class),
            tenant=self._tenant,
            prompt_ids=prompt_ids,
            max_tokens=max_tokens,
            stop_ids=(),
            sampling=sampling or Sampling(),
            text=ToyText(),
        )
        self._open[request.id] = answer, ended
        self._dispatch(Submitted(request))
        await asyncio.shield(ended)
        return answer

    def _dispatch(self, event: Event) -> None:
        now = time.monotonic()
        for action in self.core.handle(event, now):
            match action:
                case Send():
                    self.links.send(action)
                case Output(request_id, token):
                    answer, _ = self._open[request_id]
                    answer.tokens.append(token)
                    answer.times.append(now)
                case Failed(request_id, error):
                    _, ended = self._open[request_id]
                    ended.set_exception(error)
                case Ended(outcome):
                    _, ended = self._open.pop(outcome.request.id)
                    if not ended.done():
                        ended.set_result(None)
                case Warn(message) if self.core.entries:
                    print(message)


@contextlib.asynccontextmanager
async def workers(
    model: Checkpoint, settings: EngineSettings, transport: TransportChoice
) -> AsyncIterator[Addresses]:
    """On a card each if there are two."""
    last_gpu = max(torch.cuda.device_count() - 1, 0)
    with contextlib.ExitStack() as stack:
        addresses = []
        for gpu, role in enumerate((PREFILL, DECODE)):
            # One after the other: each times its own first steps, and they may share a card.
            process = answering(min(gpu, last_gpu), _work, model, settings, role, transport)
            addresses.append(await stack.enter_context(process))
        yield addresses


@contextlib.asynccontextmanager
async def front_of(addresses: Addresses, placement: Placement) -> AsyncIterator[Front]:
    front = Front(placement)
    try:
        for address in addresses:
            front.links.open(address)
        while len(front.core.workers) < len(addresses):
            await asyncio.sleep(0.01)
        yield front
    finally:
        await front.links.close()


def _work(
    parent: Connection,
    model: Checkpoint,
    settings: EngineSettings,
    role: str,
    transport: TransportChoice,
) -> None:
    async def serve() -> None:
        worker = Worker(load_engine(model, settings), Network(SECRET))
        await worker.start(role, "127.0.0.1", settings.max_context, transport)
        parent.send(worker.link_address)
        await asyncio.to_thread(parent.poll, None)  # Until the parent has gone.

    asyncio.run(serve())
