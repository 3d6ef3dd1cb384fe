import asyncio
import contextlib
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Listener

from hotstage.config.policy.types import Slo
from hotstage.tools.load.calls import Call, Reply
from hotstage.tools.load.generator import Run, replay
from hotstage.tools.load.http import HttpServer

CALL = Call(at_s=10, prompt_tokens=500, output_tokens=3)
SLO = Slo(ttft_s=1, ttft_per_1k_tokens_s=2, tpot_s=1, max_gap_s=1.5, completion_s=3.5)
ROLE = 'data: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}\n\n'
WORD = 'data:{"choices": [{"delta": {"content": "word"}}]}\n\n'
END = 'data: {"choices": [{"delta": {}, "finish_reason": "length"}]}\n\ndata: [DONE]\n\n'


@pytest.mark.parametrize(
    ("times", "ended_at_s", "ending", "missed"),
    [
        ([12, 12.5, 13], 13, "finished", []),
        ([], 10, "refused", ["refused"]),
        ([11, 12], 12, "failed", ["failed"]),
        ([12.1, 12.2, 12.3], 12.3, "finished", ["ttft"]),
        ([11, 12.1, 13.2], 13.2, "finished", ["tpot"]),
        ([11, 11.1, 12.7], 12.7, "finished", ["max_gap"]),
        ([12, 13, 13.6], 13.6, "finished", ["completion"]),
        ([11, 11.5], 12, "cut off", []),
        ([11, 11.5], 13.1, "cut off", ["max_gap"]),
        ([], 10.5, "cut off", ["ttft"]),
    ],
)
def test_a_reply_is_good_only_within_every_target(times, ended_at_s, ending, missed):
    reply = Reply(
        call=CALL,
        token_times=times,
        prompt_tokens=500,
        output_tokens=len(times),
        ended_at_s=ended_at_s,
        ending=ending,
    )
    assert reply.missed(SLO) == missed


@contextlib.asynccontextmanager
async def answering(status, text):
    async def answer(request):
        return web.Response(status=status, text=text)

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    async with Listener(app) as listener, HttpServer(str(listener.make_url("/v1/"))) as server:
        yield server


@pytest.mark.parametrize(
    ("status", "text", "ending", "tokens", "error"),
    [
        (200, ROLE + WORD + WORD + END, "finished", 2, ""),
        (200, WORD, "failed", 1, "the stream ended with no finish reason"),
        (200, WORD + 'data: {"error": {"message": "lost"}}\n\n', "failed", 1, "lost"),
        (429, '{"error": {"message": "busy"}}', "refused", 0, "busy"),
        (502, "<h1>Bad\ngateway</h1>", "failed", 0, "HTTP 502: <h1>Bad gateway</h1>"),
    ],
)
async def test_every_way_that_a_call_ends_is_a_reply(status, text, ending, tokens, error):
    async with answering(status, text) as server:
        [reply] = await replay(server, [Call(at_s=0, prompt_tokens=5, output_tokens=2)])
    assert (reply.ending, reply.output_tokens, reply.error) == (ending, tokens, error)


async def test_latency_counts_from_when_a_call_was_due_though_the_generator_stalls():
    async with answering(200, WORD + END) as server:
        run = Run(server)
        asyncio.get_running_loop().call_soon(time.sleep, 0.3)
        await run.send_on_time([Call(at_s=0.05, prompt_tokens=5, output_tokens=1)])
    assert run.replies[0].ttft_s >= run.worst_delay_s >= 0.25
