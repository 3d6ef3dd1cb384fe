"""Routes, refusals and timings, through the real front ends."""

import asyncio
import json
import threading

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hotstage.protos.inference_pb2 import GenerateRequest
from hotstage.router.observability.request_log import RequestLog
from tests.support.local import until
from tests.support.timed import policy

COMPLETE = "/v1/completions"
BODY = {"prompt": "Hi", "max_tokens": 4, "ignore_eos": True}
ROUTES = """
    classes: {interactive: {slo: {ttft: 1h}}}
    routes:
      - {name: brief, max_output_tokens: 3}
      - {name: voice, match: {header: {x-app: voice}}, slo: {tpot: 0.0001ms}}
      - {name: long, match: {min_prompt_tokens: 100}, class: batch}
      - {name: private, match: {api_key: secret}}
"""


@pytest.fixture
def routed(cluster):
    cluster.router.apply_policy(policy(ROUTES))
    return cluster


async def served_by(cluster, path=COMPLETE, body=BODY, **options):
    async with cluster.http.post(path, json=body, **options) as response:
        await response.read()
        return response.status, response.headers["x-route"], response.headers["x-traffic-class"]


async def test_a_route_is_reached_by_its_match_or_its_url(routed):
    assert await served_by(routed) == (200, "interactive", "interactive")
    assert await served_by(routed, headers={"X-App": "Voice"}) == (200, "voice", "interactive")
    assert await served_by(routed, body=BODY | {"prompt": [5] * 100}) == (200, "long", "batch")
    assert await served_by(routed, f"/routes/long{COMPLETE}") == (200, "long", "batch")
    assert (await routed.get("/routes/long/v1/models"))["data"][0]["id"] == "tiny"
    assert "did you mean long?" in (await routed.get("/routes/lung/v1/models"))["error"]["message"]


@pytest.mark.parametrize(
    ("name", "status", "code"),
    [
        ("voyce", 404, grpc.StatusCode.NOT_FOUND),
        ("private", 403, grpc.StatusCode.PERMISSION_DENIED),
    ],
)
async def test_a_route_that_is_unknown_or_not_the_callers_is_an_error(routed, name, status, code):
    assert (await routed.post(f"/routes/{name}{COMPLETE}", BODY))[0] == status
    call = routed.grpc.Generate(GenerateRequest(**BODY), metadata=[("x-route", name)])
    assert await call.code() == code


@pytest.mark.parametrize(("asked", "expected"), [(None, 3), (2, 2), (10**6, 3)])
async def test_a_route_caps_the_answer(routed, asked, expected):
    _, reply = await routed.post(f"/routes/brief{COMPLETE}", BODY | {"max_tokens": asked})
    assert reply["usage"]["completion_tokens"] == expected
    assert reply["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("on_overload", "expected"),
    [("refuse", (429, "interactive", "interactive")), ("demote", (200, "interactive", "batch"))],
)
async def test_overload_over_http_and_grpc(cluster, on_overload, expected):
    limits = f"on_overload: {on_overload}, slo: {{tpot: 1h}}, batching: {{max_batch_size: 1}}"
    cluster.router.apply_policy(policy(f"classes: {{interactive: {{{limits}}}}}"))
    cluster.engines["decode"].gate.clear()
    first = asyncio.create_task(cluster.post(COMPLETE, BODY))
    await until(lambda: cluster.router.core.requests)

    async with cluster.http.post(COMPLETE, json=BODY | {"stream": True}) as response:
        seen = response.status, response.headers["x-route"], response.headers["x-traffic-class"]
        assert seen == expected
        assert ("retry-after" in response.headers) == (on_overload == "refuse")
    if on_overload == "refuse":
        call = cluster.grpc.Generate(GenerateRequest(**BODY))
        assert await call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert (await call.trailing_metadata())["retry-after"] == "1"
    cluster.engines["decode"].gate.set()
    assert (await first)[0] == 200


async def test_a_long_chat_prompt_is_not_tokenized_behind_batch_documents(cluster, monkeypatch):
    preprocessor, gate = cluster.router._preprocessor, threading.Event()

    def encode(text, **options):
        assert text.startswith("chat") or gate.wait(60)
        return [5, 6]

    monkeypatch.setattr(preprocessor.tokenizer, "encode_prompt", encode)
    document = BODY | {"prompt": "x" * 2000, "service_tier": "flex"}
    backlog = [asyncio.create_task(cluster.post(COMPLETE, document)) for _ in range(40)]
    await until(lambda: preprocessor._prompt_threads.waiting["batch"] == 40)
    assert (await cluster.post(COMPLETE, BODY | {"prompt": "chat" * 500}))[0] == 200
    gate.set()
    assert {status for status, _ in await asyncio.gather(*backlog)} == {200}


async def test_a_miss_is_in_the_log_the_metrics_and_the_status(routed, tmp_path, caplog):
    routed.router.request_log = RequestLog(tmp_path / "requests.jsonl")
    awkward = 'a "tenant"\t%s'
    for _ in range(2):
        await served_by(routed, headers={"x-app": "voice", "x-tenant": awkward})
    await served_by(routed)

    lines = list(map(json.loads, (tmp_path / "requests.jsonl").read_text().splitlines()))
    seen = [(line["route"], line["tenant"], line["good"], line["missed"]) for line in lines]
    assert seen == [("voice", awkward, False, ["tpot"])] * 2 + [
        ("interactive", "anonymous", True, [])
    ]
    phases = sum(lines[0][f"{phase}_s"] for phase in ("queue", "prefill", "transfer", "decode"))
    assert phases == pytest.approx(lines[0]["completion_s"], abs=0.001)
    assert (lines[0]["path"], lines[0]["output_tokens"]) == ("split", 4)

    families = text_string_to_metric_families(routed.router.metrics.render().decode())
    values = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert values["hotstage_missed_targets_total", "voice", "tpot"] == 2
    assert values["hotstage_good_requests_total", "voice"] == 0
    assert values["hotstage_good_requests_total", "interactive"] == 1
    assert values["hotstage_phase_seconds_count", "prefill", "voice"] == 2

    routes = {route["name"]: route for route in (await routed.get("/status"))["routes"]}
    assert routes["voice"]["unreachable_targets"] == {"tpot": 2}
    assert routes["interactive"]["unreachable_targets"] == {}
    assert caplog.text.count("cannot meet the tpot target") == 1
