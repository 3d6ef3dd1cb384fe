"""Three Ray nodes, two routers and a Redis, joined with `hotstage serve --address`."""

import contextlib
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.batches import COMPLETE, jsonl, request
from tests.support.hosts import SWITCH, hosts, switched_network
from tests.support.joined import Router, serve_on
from tests.support.server import wait_for
from tests.support.stores import redis_server

pytestmark = pytest.mark.slow

RATE = 3000
POLICY = f"""
model: {{served_name: tiny}}
workers: {{kv_transport: tcp, kv_tokens: 4096}}
store: redis://:SECRET@{SWITCH}:6379/0
tenants:
  app: {{api_keys: sk-app}}
  metered: {{api_keys: sk-metered, tokens_per_minute: {RATE}}}
"""
LINES = 40


@pytest.fixture(scope="module")
def site(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "policy.yaml").write_text(POLICY)
    with switched_network(), contextlib.ExitStack() as stack:
        redis = stack.enter_context(contextlib.ExitStack())
        redis.enter_context(redis_server(folder, 6379, SWITCH))
        nodes = stack.enter_context(hosts(3, folder, {"HOTSTAGE_ADMIN_KEY": "boss"}))
        head, second, third = nodes
        head.start_ray(head, "front", 0, "--include-dashboard=false")
        second.start_ray(head, "front", 1)
        third.start_ray(head, "back", 1)

        flags = ["--routers", "2", "--placement", "split"]
        flags += ["--model", tiny.folder, "--config", "policy.yaml"]
        for group in ("router=front", "prefill=front", "decode=back"):
            flags += ["--node-group", group]
        launcher = serve_on(head, folder / "output.txt", *flags)
        yield {"routers": [Router(head), Router(second)], "nodes": nodes, "redis": redis} | {
            "folder": folder
        }
    launcher.wait(60)


def test_kv_crosses_between_hosts_and_each_router_knows_the_other(site):
    first, second = site["routers"]
    assert first.ask(seed=1) == second.ask(seed=1)
    for router in (first, second):
        status = router.status()
        hosts_by_role = {worker["role"]: worker["host"] for worker in status["workers"]}
        assert hosts_by_role == {
            "prefill": site["nodes"][1].address,
            "decode": site["nodes"][2].address,
        }
        assert [pair["transport"] for pair in status["pairs"]] == ["tcp"]

    def hashes():
        return [router["policy_hash"] for router in first.status()["routers"]]

    (before, _) = wait_for(lambda: len(hashes()) == 2 and hashes())
    (site["folder"] / "policy.yaml").write_text(POLICY + "routes: [{name: voice}]")
    wait_for(lambda: before not in hashes())
    assert len(set(hashes())) == 1


def test_a_tenants_quota_holds_across_both_routers(site):
    first, second = site["routers"]
    with pytest.raises(openai.RateLimitError):  # noqa: PT012
        for _ in range(100):
            first.ask(seed=1, key="sk-metered")
    # A pause is news too, so once the second has heard of it, it has heard of those tokens.
    first.operate("PUT", "/drain/classes/batch")
    wait_for(lambda: second.status()["classes"][-1]["paused"])
    second.operate("DELETE", "/drain/classes/batch")

    served = 0
    with contextlib.suppress(openai.RateLimitError):
        while second.ask(seed=1, key="sk-metered"):
            served += 300
    assert served < RATE / 2  # Only what has refilled since. Alone, it would have served RATE.


def test_no_accepted_job_is_lost_when_redis_is_killed(site):
    first, second = site["routers"]
    lines = [request(number, max_tokens=200) for number in range(LINES)]
    file = first.client.files.create(file=("lines", jsonl(lines)), purpose="batch")
    batch = first.client.batches.create(
        input_file_id=file.id, endpoint=COMPLETE, completion_window="24h"
    )
    wait_for(lambda: first.client.batches.retrieve(batch.id).status != "validating")
    site["redis"].close()
    assert first.ask(seed=1) == second.ask(seed=1)
    site["redis"].enter_context(redis_server(site["folder"], 6379, SWITCH))

    wait_for(lambda: second.client.batches.retrieve(batch.id).status == "completed")
    output_id = second.client.batches.retrieve(batch.id).output_file_id
    results = map(json.loads, second.client.files.content(output_id).text.splitlines())
    assert sorted(result["custom_id"] for result in results) == sorted(
        line["custom_id"] for line in lines
    )
    assert (site["folder"] / "files" / output_id).is_file()
    wait_for(lambda: len(first.status()["routers"]) == 2)


def test_no_request_is_lost_when_a_whole_node_dies_under_load(site):
    routers, enough = site["routers"], threading.Event()
    calm = [routers[0].ask(seed) for seed in range(6)]

    def keep_asking(seed):
        asks = itertools.takewhile(lambda _: not enough.is_set(), itertools.count())
        return {routers[seed % 2].ask(seed) for _ in asks}

    with ThreadPoolExecutor(6) as callers:
        answers = callers.map(keep_asking, range(6))
        try:
            wait_for(lambda: routers[0].status()["workers"][0]["running"] >= 4)
            site["nodes"][2].cut_power()
            wait_for(lambda: all(router.status()["workers_lost"] for router in routers))
        finally:
            enough.set()
        assert list(answers) == [{answer} for answer in calm]
    assert all(router.status()["restarts"]["lost"] for router in routers)
