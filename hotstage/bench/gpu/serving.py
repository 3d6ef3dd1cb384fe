"""Two worker processes: exactness, the cost of a hand-off, and chat under a backlog."""

import asyncio
import random
import statistics
import time

from hotstage.bench.gpu.findings import Check, Figure, Figures
from hotstage.bench.gpu.pair import Addresses, Answer, front_of, workers
from hotstage.bench.gpu.scale import Scale
from hotstage.bench.gpu.shapes import random_model
from hotstage.bench.steps import Shape, random_prompt
from hotstage.engine.architecture import Architecture
from hotstage.engine.interface import EngineSettings
from hotstage.load.calls import Call, Reply
from hotstage.load.mixes import CHAT
from hotstage.policy.types import BATCH, INTERACTIVE, Placement, Policy
from hotstage.protos.worker_pb2 import Sampling

CROWD = 12
ANSWER_TOKENS = 16
HAND_OFFS = 9
HAND_OFF_COST = 0.05
DOCUMENT_ANSWER_TOKENS = 64
LONGEST_CHAT = 256


async def serve_on_the_best_transport(scale: Scale) -> Figures:
    checkpoint = random_model(scale.model)
    model = checkpoint.architecture
    async with workers(checkpoint, _settings(scale), "auto") as addresses:
        for figure in await _exactness(addresses, model, scale):
            yield figure
        for figure in await _hand_off(addresses, model, scale, HAND_OFF_COST):
            yield figure
        for placement in ("split", "colocated", "adaptive"):
            for figure in await _chat_under_backlog(addresses, model, scale, placement):
                yield figure


async def serve_over_tcp(scale: Scale) -> Figures:
    checkpoint = random_model(scale.model)
    model = checkpoint.architecture
    async with workers(checkpoint, _settings(scale), "tcp") as addresses:
        for figure in await _exactness(addresses, model, scale):
            yield figure
        for figure in await _hand_off(addresses, model, scale, most_cost=None):
            yield figure


def _settings(scale: Scale) -> EngineSettings:
    length = max(scale.prompt_tokens + DOCUMENT_ANSWER_TOKENS, LONGEST_CHAT)
    return scale.settings([Shape.decode(scale.backlog + CROWD, length)])


async def _exactness(addresses: Addresses, model: Architecture, scale: Scale) -> list[Figure]:
    """A crowd that is split and chunked, against each of its requests alone on one worker."""
    requests = [
        (
            random_prompt(model, random.randint(1, scale.prompt_tokens)),
            ANSWER_TOKENS,
            Sampling(temperature=seed % 2, top_p=0.9, seed=seed, logprobs=2),
        )
        for seed in range(CROWD)
    ]
    async with front_of(addresses, "split") as front:
        crowded = await asyncio.gather(*(front.ask(*request) for request in requests))
        missing = CROWD - front.core.transfers.total()
    async with front_of(addresses, "colocated") as front:
        alone = [await front.ask(*request) for request in requests]
    differing = sum(_bits(one) != _bits(other) for one, other in zip(crowded, alone, strict=True))
    return [
        Check("hand-offs that failed", missing, at_most=0),
        Check("answers that differ in a crowd", differing, at_most=0),
    ]


def _bits(answer: Answer) -> list[tuple[float, ...]]:
    return [(t.id, t.logprob, *t.top_ids, *t.top_logprobs) for t in answer.tokens]


async def _hand_off(
    addresses: Addresses, model: Architecture, scale: Scale, most_cost: float | None
) -> list[Figure]:
    figures, second_token_s = [], {}
    for placement in ("colocated", "split"):
        async with front_of(addresses, placement) as front:
            prompts = [random_prompt(model, scale.prompt_tokens) for _ in range(HAND_OFFS)]
            answers = [await front.ask(prompt, max_tokens=2) for prompt in prompts]
            second_token_s[placement] = statistics.median(a.times[1] - a.sent_at for a in answers)
            figures.append(
                Figure(f"second token, {placement}, ms", 1e3 * second_token_s[placement])
            )
            for source in front.core.pool("decode")[0].sources.values():
                speed = source.size_bytes / source.moving_s
                figures.append(Figure(f"hand-off by {source.transport}, GB/s", speed / 1e9))
    cost = second_token_s["split"] / second_token_s["colocated"] - 1
    return [*figures, Figure("share that the hand-off adds", cost, at_most=most_cost)]


async def _chat_under_backlog(
    addresses: Addresses, model: Architecture, scale: Scale, placement: Placement
) -> list[Figure]:
    documents: list[Answer] = []
    async with front_of(addresses, placement) as front:
        began_at = time.monotonic()

        async def summarise() -> None:
            while time.monotonic() < began_at + scale.traffic_s:
                prompt = random_prompt(model, scale.prompt_tokens)
                documents.append(await front.ask(prompt, DOCUMENT_ANSWER_TOKENS, None, BATCH))

        async def chat(call: Call) -> Reply:
            await asyncio.sleep(began_at + call.at_s - time.monotonic())
            answer = await front.ask(random_prompt(model, call.prompt_tokens), call.output_tokens)
            times = [at - began_at for at in answer.times]
            return Reply(
                call=call,
                token_times=times,
                prompt_tokens=call.prompt_tokens,
                output_tokens=len(times),
                ended_at_s=times[-1],
                ending="finished",
            )

        calls = CHAT.calls(scale.chats_per_second, scale.traffic_s, seed=0)
        backlog = asyncio.gather(*(summarise() for _ in range(scale.backlog)))
        replies, _ = await asyncio.gather(asyncio.gather(*map(chat, calls)), backlog)
        elapsed_s = time.monotonic() - began_at

    slo = Policy().classes[INTERACTIVE].slo
    tokens = len(documents) * (scale.prompt_tokens + DOCUMENT_ANSWER_TOKENS)
    return [
        Figure(
            f"{placement}, share of chats good", statistics.mean(r.is_good(slo) for r in replies)
        ),
        Figure(f"{placement}, backlog, tokens/s", tokens / elapsed_s),
    ]
