"""`hotstage bench peers`: Hotstage beside other servers of the same model, all through HTTP.

The servers take turns, so each has the machine to itself. A figure is the best of its rounds.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable
from functools import partial

from hotstage.bench.solo import ask, one_worker
from hotstage.bench.table import print_table
from hotstage.client import RefusedError
from hotstage.errors import SetupError
from hotstage.load.calls import Call, Reply
from hotstage.load.generator import Run
from hotstage.load.http import HttpServer, checked_url
from hotstage.load.server import UnreachableError
from hotstage.policy.types import BATCH
from hotstage.progress import announce

ROUNDS = 3
CONTEXT, ANSWER_TOKENS = 256, 64
CALLERS, DOCUMENTS_EACH, DOCUMENT_TOKENS = 16, 2, 740

Measure = Callable[[Run], Awaitable[float]]


def report(model: str | None, urls: list[str]) -> None:
    urls = list(map(checked_url, urls))
    asyncio.run(_check_reachable(urls))
    with one_worker(model, policy={"classes": {"interactive": {"slo": "none"}}}) as own_url:
        best = asyncio.run(_measure_all([own_url, *urls]))
    rows = [
        [work, *(f"{rate:.1f}" for rate in rates), f"{rates[0] / max(rates[1:]):.2f}x"]
        for work, rates in best.items()
    ]
    print_table("Tokens a second", ["work", "Hotstage", *urls, "over the faster peer"], rows)


async def _check_reachable(urls: list[str]) -> None:
    for url in urls:
        async with HttpServer(url) as server:
            try:
                await server.first_model()
            except (RefusedError, UnreachableError) as error:
                raise SetupError(f"Cannot use {url}: {error}. Start that server first.") from None


async def _measure_all(urls: list[str]) -> dict[str, list[float]]:
    repeated: dict[str, Measure] = {
        **{f"decode of {size}": partial(_decode, size) for size in (1, 8, 32)},
        **{f"prefill of {tokens}": partial(_prefill, tokens) for tokens in (256, 2048)},
    }
    turns = [*list(repeated.items()) * ROUNDS, ("a backlog", _backlog)]
    best = {work: [0.0] * len(urls) for work, _ in turns}
    async with contextlib.AsyncExitStack() as stack:
        servers = [await stack.enter_async_context(HttpServer(url)) for url in urls]
        for server in servers:
            server.model = await server.first_model()
            one_word = await ask(Run(server), Call(at_s=0, prompt_tokens=1, output_tokens=2))
            server.template_tokens = one_word.prompt_tokens - 1
        for (work, measure), (index, server) in itertools.product(turns, enumerate(servers)):
            rate = await measure(Run(server))
            announce(f"{server.url}, {work}: {rate:.1f}")
            best[work][index] = max(best[work][index], rate)
    return best


async def _prefill(tokens: int, run: Run) -> float:
    reply = await ask(run, Call(at_s=0, prompt_tokens=tokens, output_tokens=1))
    return reply.prompt_tokens / reply.ttft_s


async def _decode(sequences: int, run: Run) -> float:
    """The prompts are sent twice, so that all are cached and the answers start together."""

    def call(sequence: int, output_tokens: int) -> Call:
        return Call(
            at_s=0,
            prompt_tokens=CONTEXT,
            output_tokens=output_tokens,
            part_ids=(sequence,),
            part_tokens=CONTEXT,
        )

    await asyncio.gather(*(ask(run, call(one, 1)) for one in range(sequences)))
    replies = await asyncio.gather(
        *(ask(run, call(one, ANSWER_TOKENS)) for one in range(sequences))
    )
    return rate_while_all_decode(replies)


def rate_while_all_decode(replies: list[Reply]) -> float:
    start = max(reply.token_times[0] for reply in replies)
    end = min(reply.token_times[-1] for reply in replies)
    if end <= start:
        raise SetupError(f"A server did not decode {len(replies)} at once. Give it more slots.")
    tokens = 0.0
    for reply in replies:
        events = sum(start < time <= end for time in reply.token_times)
        tokens += events * reply.output_tokens / len(reply.token_times)  # Some have no text.
    return tokens / (end - start)


async def _backlog(run: Run) -> float:
    """It counts prompts and answers."""
    document = Call(at_s=0, prompt_tokens=DOCUMENT_TOKENS, output_tokens=ANSWER_TOKENS, route=BATCH)

    async def summarise() -> None:
        for _ in range(DOCUMENTS_EACH):
            await ask(run, document)

    await asyncio.gather(*(summarise() for _ in range(CALLERS)))
    return sum(reply.prompt_tokens + reply.output_tokens for reply in run.replies) / run.now_s
