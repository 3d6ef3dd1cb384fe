"""How fast a server is, as the load generator sees it over HTTP."""

import asyncio
import itertools
import statistics

from hotstage.config.policy.types import BATCH, INTERACTIVE, Policy
from hotstage.tools.gpu_check.findings import Check, Figure, Figures
from hotstage.tools.gpu_check.scale import Scale
from hotstage.tools.load.calls import Call, Reply
from hotstage.tools.load.generator import Run, replay
from hotstage.tools.load.http import HttpServer
from hotstage.tools.load.mixes import CHAT

HAND_OFFS = 9
DOCUMENT_ANSWER_TOKENS = 64
DECODE_TOKENS = 128
GOOD_SHARE = 0.95


async def chat_under_a_backlog(client: HttpServer, scale: Scale) -> Figures:
    run = Run(client)
    document = _call(scale.prompt_tokens, DOCUMENT_ANSWER_TOKENS, BATCH)

    async def summarise() -> None:
        await run.send_in_turn(
            itertools.takewhile(lambda _: run.now_s < scale.traffic_s, itertools.repeat(document))
        )

    await asyncio.gather(
        run.send_on_time(CHAT.calls(scale.chats_per_second, scale.traffic_s, seed=0)),
        *(summarise() for _ in range(scale.backlog)),
    )
    yield _check_whole("under a backlog", run.replies)
    chats = [reply for reply in run.replies if reply.call.route == INTERACTIVE]
    documents = [reply for reply in run.replies if reply.call.route == BATCH]
    slo = Policy().classes[INTERACTIVE].slo
    good_share = statistics.mean(reply.is_good(slo) for reply in chats)
    yield Figure("share of chats within their targets", good_share, at_least=GOOD_SHARE)
    yield Figure("a chat's first token, ms", 1e3 * statistics.median(r.ttft_s for r in chats))
    yield Figure("a chat's later tokens, ms", 1e3 * statistics.median(r.tpot_s for r in chats))
    tokens = sum(reply.prompt_tokens + reply.output_tokens for reply in documents)
    yield Figure("backlog, tokens/s", tokens / run.now_s)


async def time_decodes(client: HttpServer, scale: Scale) -> Figures:
    """Unlike the engine's own times, these include the scheduler, the router and HTTP."""
    for callers in scale.served_batch_sizes:
        calls = [_call(scale.context, DECODE_TOKENS, BATCH) for _ in range(callers)]
        replies = await replay(client, calls)
        yield _check_whole(f"with {callers} at once", replies)
        gap_s = statistics.median(gap for reply in replies for gap in _gaps(reply))
        yield Figure(f"gap between tokens, {callers} at once at {scale.context}, ms", 1e3 * gap_s)


async def time_hand_offs(client: HttpServer, scale: Scale, target: float | None) -> Figures:
    """A hand-off delays only the second token, so it costs what that gap has over a later one."""
    run = Run(client)
    await run.send_in_turn([_call(scale.prompt_tokens, 8, INTERACTIVE)] * HAND_OFFS)
    yield _check_whole("one at a time", run.replies)
    first_s = statistics.median(reply.ttft_s for reply in run.replies)
    second_s = statistics.median(_gaps(reply)[0] for reply in run.replies)
    later_s = statistics.median(gap for reply in run.replies for gap in _gaps(reply)[1:])
    yield Figure(f"first token of a prompt of {scale.prompt_tokens}, ms", 1e3 * first_s)
    share = (second_s - later_s) / (first_s + later_s)
    yield Figure("share that the hand-off adds to the second token's time", share, at_most=target)


def _call(prompt_tokens: int, output_tokens: int, route: str) -> Call:
    return Call(at_s=0, prompt_tokens=prompt_tokens, output_tokens=output_tokens, route=route)


def _check_whole(when: str, replies: list[Reply]) -> Check:
    broken = [
        r for r in replies if r.ending != "finished" or r.output_tokens != r.call.output_tokens
    ]
    for reply in broken[:3]:
        print(f"A request {reply.ending} after {reply.output_tokens} tokens. {reply.error}")
    return Check(f"requests without a whole answer, {when}", len(broken), at_most=0)


def _gaps(reply: Reply) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(reply.token_times)]
