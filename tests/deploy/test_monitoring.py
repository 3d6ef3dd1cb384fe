import asyncio
import contextlib
import json
import subprocess
from pathlib import Path

import aiohttp
import yaml

from tests.support.chart import DEPLOY, running
from tests.support.local import TIMEOUT_S, local_cluster
from tests.support.needs import program
from tests.support.stores import free_port

ALERTS = DEPLOY / "monitoring/alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
GATEWAY = ["vllm:num_requests_waiting", "vllm:num_requests_running", "vllm:kv_cache_usage_perc"]


def test_the_alerts_fire_when_they_should():
    command = [program("promtool"), "test", "rules", Path(__file__).with_name("alerts_test.yaml")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_has_an_entry_in_the_runbook():
    for rule in (rule for rule in RULES if "alert" in rule):
        page, _, anchor = rule["annotations"]["runbook"].partition("#")
        assert f"### {anchor}\n" in (DEPLOY.parent / page).read_text().lower()


def dashboard_queries():
    panels = json.loads((DEPLOY / "monitoring/grafana.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel.get("targets", [])):
        query = target["expr"].replace("$job", "hotstage").replace("$route", ".*")
        yield query.replace("$__rate_interval", "1m")


async def test_prometheus_scrapes_the_cluster_and_every_query_has_data(tiny, tmp_path):
    (tmp_path / "policy.yaml").write_text("routes: [{name: voice, slo: {ttft: 123ms}}]")
    async with local_cluster(tiny, config=tmp_path / "policy.yaml") as cluster:
        target = {"targets": [cluster.url.removeprefix("http://")]}
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(ALERTS)],
            "scrape_configs": [{"job_name": "hotstage", "static_configs": [target]}],
        }
        (tmp_path / "config.json").write_text(json.dumps(config))
        address = f"127.0.0.1:{free_port()}"
        flags = {"config.file": tmp_path / "config.json", "web.listen-address": address}

        async def has_data(query):
            url = f"http://{address}/api/v1/query"
            with contextlib.suppress(aiohttp.ClientError):
                async with http.get(url, params={"query": query}) as response:
                    series = (await response.json())["data"]["result"]
                    return any(one["value"][1] != "NaN" for one in series)

        lacking = [*dashboard_queries(), *GATEWAY, *(r["record"] for r in RULES if "record" in r)]
        lacking.append('hotstage_first_token_seconds_bucket{le="0.123"}')
        with running("prometheus", flags | {"storage.tsdb.path": tmp_path / "data"}, tmp_path):
            async with aiohttp.ClientSession() as http:
                for _ in range(TIMEOUT_S):
                    await cluster.post("/v1/completions", {"prompt": "Hi", "max_tokens": 5})
                    lacking = [query for query in lacking if not await has_data(query)]
                    if not lacking:
                        break
                    await asyncio.sleep(1)
        assert lacking == []
