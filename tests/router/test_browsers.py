"""A page from another site gets in only if the policy lists its origin."""

import contextlib

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.api import COMPLETE
from tests.support.browser import chromium
from tests.support.local import local_cluster
from tests.support.timed import policy

BODY = {"prompt": "Hi", "max_tokens": 4, "ignore_eos": True}
LISTED = "https://app.example.com"

# None of these needs a preflight, so the browser sends each without asking.
SEND_UNASKED = """async ([url, body]) => {
  const form = new FormData();
  form.append("purpose", "batch");
  form.append("file", new Blob(["{}"]), "requests.jsonl");
  await fetch(`${url}/v1/completions`, {method: "POST", mode: "no-cors", body});
  await fetch(`${url}/v1/files`, {method: "POST", mode: "no-cors", body: form});
}"""
STREAM = """async ([url, body]) => {
  const headers = {"content-type": "application/json", authorization: "Bearer none", "x-app": "a"};
  const response = await fetch(`${url}/v1/completions`, {method: "POST", headers, body})
    .catch(() => null);
  return response && [response.headers.get("x-route"), await response.text()];
}"""


@contextlib.asynccontextmanager
async def another_site():
    async def page(request):
        return web.Response(text="<title>Another site</title>", content_type="text/html")

    app = web.Application()
    app.router.add_get("/", page)
    async with TestServer(app, host="127.0.0.1") as server:
        yield f"http://127.0.0.1:{server.port}"


async def test_in_chromium_a_page_can_call_only_once_its_origin_is_listed(cluster):
    call = [cluster.url, '{"prompt": "Hi", "max_tokens": 4, "stream": true}']
    async with another_site() as origin, chromium() as browser:
        page = await browser.new_page()
        await page.goto(origin)
        await page.evaluate(SEND_UNASKED, call)
        assert await page.evaluate(STREAM, call) is None
        assert cluster.engines["prefill"].submitted == 0
        assert (await cluster.get("/v1/files"))["data"] == []

        cluster.router.apply_policy(policy(f"cors: {{origins: ['{origin}']}}"))
        route, events = await page.evaluate(STREAM, call)
        assert (route, events.endswith("data: [DONE]\n\n")) == ("interactive", True)
        await page.evaluate(SEND_UNASKED, call)
        assert len((await cluster.get("/v1/files"))["data"]) == 1


async def test_only_listed_origins_and_the_servers_own_are_served(cluster):
    cluster.router.apply_policy(policy(f"cors: {{origins: [{LISTED.upper()}:443/]}}"))
    for headers, status in [
        ({"origin": LISTED}, 200),
        ({"origin": cluster.url}, 200),
        ({"origin": "https://proxy.example.com", "sec-fetch-site": "same-origin"}, 200),
        ({"origin": "https://other.example.com"}, 403),
        ({"origin": f"{LISTED}.other.example.com"}, 403),
        ({"origin": "http://app.example.com"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site", "sec-fetch-mode": "no-cors"}, 403),
    ]:
        async with cluster.http.post(COMPLETE, json=BODY, headers=headers) as response:
            assert response.status == status, headers
            is_listed = headers.get("origin") == LISTED
            assert ("access-control-allow-origin" in response.headers) == is_listed
    async with cluster.http.post(COMPLETE, json={}, headers={"origin": LISTED}) as refusal:
        assert (refusal.status, refusal.headers["access-control-allow-origin"]) == (400, LISTED)


async def test_a_server_without_keys_answers_only_to_loopback_names(cluster):
    for host in ("localhost:8000", "LOCALHOST", "app.localhost", "[::1]:80", "127.0.0.2"):
        async with cluster.http.get("/v1/files", headers={"host": host}) as response:
            assert response.status == 200
    for host in ("other.example.com:8000", "localhost.example.com", "127.0.0.1.example.com", "["):
        rebound = {"host": host, "origin": f"http://{host}", "sec-fetch-site": "same-origin"}
        for method, path in [("GET", "/v1/files"), ("PUT", "/drain/classes/batch")]:
            async with cluster.http.request(method, path, headers=rebound) as response:
                assert (await response.json())["error"]["code"] == "host_not_allowed"
    assert not cluster.router.core.paused


@pytest.mark.parametrize("has_key", [True, False], ids=["a key", "--allow-anonymous"])
async def test_behind_a_proxy_any_host_is_served(tiny, monkeypatch, has_key):
    if has_key:
        monkeypatch.setenv("HOTSTAGE_API_KEY", "sk-one")
    headers = {"host": "llm.example.com", "authorization": "Bearer sk-one"}
    async with local_cluster(tiny, allow_anonymous=not has_key) as cluster:
        assert (await cluster.post(COMPLETE, BODY, headers=headers))[0] == 200
        foreign = headers | {"origin": LISTED}
        assert (await cluster.post(COMPLETE, BODY, headers=foreign))[0] == 403
