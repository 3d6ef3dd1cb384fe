"""What callers and operators see while the only worker's replacement starts."""

import asyncio

from hotstage.roles import build_core
from hotstage.router.api.http import replying
from hotstage.router.control import starts
from hotstage.worker.links import RouterLinks
from hotstage.worker.loop import Worker
from tests.support.batches import COMPLETE, finish, ids, jsonl, request, sdk, submit
from tests.support.local import local_cluster, until

BODY = {"prompt": "Hi", "max_tokens": 8, "ignore_eos": True, "seed": 1}


async def test_a_stream_and_a_batch_wait_while_status_shows_the_start(tiny, monkeypatch):
    monkeypatch.setattr(replying, "KEEP_ALIVE_S", 0.01)
    async with local_cluster(tiny, prefill=0, decode=1, placement="colocated") as cluster:
        router, engine, client = cluster.router, cluster.engines["decode"], sdk(cluster)
        engine.gate.clear()
        batch = await submit(client, jsonl([request(0)]))
        await until(lambda: router.core.requests)
        (line,) = router.core.requests

        links = RouterLinks(router.settings.network(), "decode", "127.0.0.1")
        await links.listen()
        router.links.open(links.address)
        await until(lambda: router.core.starts.under_way)
        await cluster.workers["decode"].stop()
        await until(lambda: not router.core.workers)
        assert starts.NO_WORKER_TIMEOUT_S == 0  # So only the start keeps anyone waiting.

        async with cluster.http.post(COMPLETE, json=BODY | {"stream": True}) as stream:
            await stream.content.readuntil(replying.KEEP_ALIVE)
            await asyncio.sleep(1.1)  # The router's clock ticks.
            assert line in router.core.requests
            status = await cluster.get("/status")
            assert status["outage"] == "No worker is running, and one is still starting"
            (starting,) = status["starting"]
            assert (starting["id"], starting["stage"]) == (links.identity.id, "loading")

            engine.gate.set()
            await until(lambda: cluster.workers["decode"].core.is_empty)
            replacement = cluster.workers["decode"] = Worker(engine, links, build_core)
            await replacement.start(router.settings.max_context)
            cluster.clients.push_async_callback(replacement.stop)
            assert '"finish_reason":"length"' in await stream.text()
        _, output, errors = await finish(client, batch)
        assert (ids(output), errors) == ([0], [])
