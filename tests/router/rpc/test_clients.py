"""Clients that know only the standard services or inference.proto, over TLS and with a key."""

import asyncio
import json
import os
import shutil
import ssl
import subprocess
from pathlib import Path

import aiohttp
import pytest

from tests.support.local import local_cluster
from tests.support.needs import lacking, program
from tests.support.tls import save_certificates

NODE_CLIENT = Path(__file__).with_name("node")
PROTO = Path(__file__).parents[3] / "protos/inference.proto"
KEY = "sk-client"
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20, "seed": 3}


async def run(*command, **options):
    return await asyncio.to_thread(
        subprocess.run, command, capture_output=True, text=True, timeout=60, **options
    )


@pytest.fixture
async def secured(tiny, tmp_path, monkeypatch):
    """The gRPC address, the authority's certificate, and the answer to CHAT over HTTPS."""
    authority, certificate, key = save_certificates(tmp_path)
    monkeypatch.setenv("HOTSTAGE_API_KEY", KEY)
    async with local_cluster(tiny, tls_cert=certificate, tls_key=key) as cluster:
        url = cluster.url.replace("http:", "https:") + "/v1/chat/completions"
        async with (
            aiohttp.ClientSession(headers={"authorization": f"Bearer {KEY}"}) as http,
            http.post(url, json=CHAT, ssl=ssl.create_default_context(cafile=authority)) as response,
        ):
            answer = (await response.json())["choices"][0]["message"]["content"]
        with pytest.raises(aiohttp.ClientError):
            await cluster.get("/health")
        yield cluster.grpc_address, authority, answer


async def test_grpcurl(secured):
    address, authority, answer = secured
    grpcurl = [program("grpcurl"), "-cacert", authority]
    assert "hotstage.v1.Inference" in (await run(*grpcurl, address, "list")).stdout.split()
    health = await run(*grpcurl, address, "grpc.health.v1.Health/Check")
    assert json.loads(health.stdout) == {"status": "SERVING"}

    call = ["-d", json.dumps(CHAT), address, "hotstage.v1.Inference/Generate"]
    assert "Unauthenticated" in (await run(*grpcurl, *call)).stderr
    answered = await run(*grpcurl, "-H", f"authorization: Bearer {KEY}", *call)
    assert json.loads(answered.stdout)["choices"][0]["text"] == answer


async def test_a_javascript_client_generated_from_the_proto(secured, tmp_path):
    address, authority, answer = secured
    modules = NODE_CLIENT / "node_modules"
    if not modules.is_dir():
        lacking(f"`npm install --no-package-lock` in {NODE_CLIENT}")
    (tmp_path / "node_modules").symlink_to(modules)
    for file in (PROTO, NODE_CLIENT / "client.mjs", NODE_CLIENT / "package.json"):
        shutil.copy(file, tmp_path)
    plugin = {"local": "node_modules/.bin/protoc-gen-es", "out": ".", "opt": "target=js"}
    template = json.dumps({"version": "v2", "plugins": [plugin]})
    generated = await run(
        program("buf"), "generate", "--template", template, PROTO.name, cwd=tmp_path
    )
    assert generated.returncode == 0, generated.stderr

    environment = os.environ | {"NODE_EXTRA_CA_CERTS": str(authority)}
    called = await run(
        program("node"), "client.mjs", f"https://{address}", KEY, cwd=tmp_path, env=environment
    )
    assert called.returncode == 0, called.stderr
    assert json.loads(called.stdout) == {
        "streamed": answer,
        "whole": answer,
        "withoutKey": "Unauthenticated",
    }
