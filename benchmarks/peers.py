"""`python -m benchmarks peers`: Hotstage beside other servers of the same model, all through HTTP.

Each server has the machine to itself: the peers are measured before Hotstage starts and again
after it has stopped, since even an idle Ray would slow them. A figure is the better of its two.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from benchmarks.clusters import ask, one_worker
from benchmarks.table import print_table
from hotstage.client import RefusedError, base_url
from hotstage.config.policy.types import BATCH
from hotstage.errors import SetupError
from hotstage.progress import announce
from hotstage.tools.load.calls import Call, Reply
from hotstage.tools.load.generator import Run
from hotstage.tools.load.http import HttpServer
from hotstage.tools.load.server import UnreachableError

SETTLE_S = 3.0  # Some servers spin for a while after their last request.
CONTEXT, ANSWER_TOKENS = 256, 64
PREFILL_TOKENS = 1024  # A shorter prompt is repeated.
CALLERS, DOCUMENTS_EACH, DOCUMENT_TOKENS = 16, 2, 740

Measure = Callable[[Run], Awaitable[float]]


def report(model: str | None, urls: list[str]) -> None:
    urls = list(map(base_url, urls))
    before = [asyncio.run(_measure(url, SHORT_WORK)) for url in urls]
    with one_worker(model, policy={"classes": {"interactive": {"slo": "none"}}}) as own_url:
        own = [asyncio.run(_measure(own_url, work)) for work in (SHORT_WORK, ALL_WORK)]
    after = [asyncio.run(_measure(url, ALL_WORK)) for url in urls]

    rows, servers = [], [own, *zip(before, after, strict=True)]
    for work in ALL_WORK:
        ours, *theirs = (max(first.get(work, 0), second[work]) for first, second in servers)
        rates = (f"{rate:.1f}" for rate in (ours, *theirs))
        rows.append([work, *rates, f"{ours / max(theirs):.2f}x"])
    print_table("Tokens a second", ["work", "Hotstage", *urls, "over the faster peer"], rows)


async def _measure(url: str, works: dict[str, Measure]) -> dict[str, float]:
    async with HttpServer(url) as server:
        try:
            server.model = await server.first_model()
        except (RefusedError, UnreachableError) as error:
            raise SetupError(f"Cannot use {url}: {error}. Start that server first.") from None
        await asyncio.sleep(SETTLE_S)
        one_word = await ask(Run(server), Call(at_s=0, prompt_tokens=1, output_tokens=2))
        server.template_tokens = one_word.prompt_tokens - 1
        rates = {}
        for work, measure in works.items():
            rates[work] = await measure(Run(server))
            announce(f"{url}, {work}: {rates[work]:.1f}")
        return rates


async def _prefill(tokens: int, run: Run) -> float:
    call = Call(at_s=0, prompt_tokens=tokens, output_tokens=1)
    replies = [await ask(run, call) for _ in range(max(PREFILL_TOKENS // tokens, 1))]
    return max(reply.prompt_tokens / reply.ttft_s for reply in replies)


async def _decode(sequences: int, run: Run) -> float:
    """Output tokens a second. The prompts are cached first, so the answers start together."""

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
    """Prompt and output tokens a second, for callers who each summarise documents."""
    document = Call(at_s=0, prompt_tokens=DOCUMENT_TOKENS, output_tokens=ANSWER_TOKENS, route=BATCH)

    async def summarise() -> None:
        for _ in range(DOCUMENTS_EACH):
            await ask(run, document)

    await asyncio.gather(*(summarise() for _ in range(CALLERS)))
    return sum(reply.prompt_tokens + reply.output_tokens for reply in run.replies) / run.now_s


SHORT_WORK: dict[str, Measure] = {
    **{f"decode of {size}": partial(_decode, size) for size in (1, 8, 32)},
    **{f"prefill of {tokens}": partial(_prefill, tokens) for tokens in (256, 2048)},
}
ALL_WORK = SHORT_WORK | {"a backlog": _backlog}  # It is long enough to be steady in one run.
