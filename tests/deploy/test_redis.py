"""The store, as a router's pod would open it, on a real Redis with the chart's settings."""

import contextlib
import json
import socket
import subprocess
from collections import defaultdict

import pytest

from hotstage.config.policy.load import parse_config
from hotstage.store.backend import StoreError
from hotstage.store.redis import RedisBackend
from tests.support.chart import DEPLOY, expanded, pod_templates, render, variables_of
from tests.support.needs import program
from tests.support.server import wait_for
from tests.support.stores import free_port
from tests.support.tls import save_certificates

PASSWORD = "a/b#c?d%41@e:[f]+g  *\th"


@contextlib.contextmanager
def charts_redis(folder, port, *flags):
    pod = render()["StatefulSet", "demo-redis"]["spec"]["template"]
    arguments = [
        expanded(one, {"PASSWORD": PASSWORD}) for one in pod["spec"]["containers"][0]["args"]
    ]
    command = [program("redis-server"), *arguments, "--bind", "127.0.0.1", *map(str, flags)]

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(is_listening)
            yield
        finally:
            process.kill()


def render_external(port, *flags):
    return render("--set", f"existingSecret=own,redis.external=127.0.0.1:{port}", *flags)


async def kept_bytes(rendered, folder, monkeypatch):
    """Writes to the store, and returns how much room it leaves to Ray."""
    secrets = defaultdict(str, redis_password=PASSWORD)
    for name, value in variables_of(pod_templates(rendered)[1], secrets).items():
        if name.startswith("HOTSTAGE_"):
            monkeypatch.setenv(name, value.replace("/mnt/redis-ca", str(folder)))
    text = rendered["ConfigMap", "demo-policy"]["data"]["policy.yaml"]
    backend = RedisBackend(parse_config(text.encode(), DEPLOY / "policy.yaml").startup.store)
    async with contextlib.aclosing(backend):
        assert await backend.commit({("table", "key"): b"value"}, expected={})
        return (await backend.room()).kept_bytes


async def test_any_password_opens_the_store_which_leaves_ray_a_quarter(tmp_path, monkeypatch):
    port = free_port()
    with charts_redis(tmp_path, port, "--port", port):
        assert await kept_bytes(render_external(port), tmp_path, monkeypatch) == 128 << 20


@pytest.mark.parametrize("ending", ["", "\n"])
def test_ray_gets_the_whole_password_although_kuberay_does_not_quote_it(ending):
    (before,) = pod_templates(render())[0]["spec"]["containers"][0]["args"]
    start = f"{before} && ulimit -n 64; printf '<%s>' --redis-password=$REDIS_PASSWORD"
    variables = {"REDIS_PASSWORD": PASSWORD + ending}
    given = subprocess.check_output(["/bin/bash", "-c", "--", start], env=variables, text=True)
    assert given == f"<--redis-password={PASSWORD}>"


@pytest.mark.parametrize(("value", "argument"), [("1gb", "1gb"), (1 << 30, "1073741824")])
def test_the_most_memory_may_be_a_number_of_bytes(value, argument):
    redis = render("--set-json", f"redis.maxMemory={json.dumps(value)}")[
        "StatefulSet", "demo-redis"
    ]
    assert argument in redis["spec"]["template"]["spec"]["containers"][0]["args"]


async def test_an_external_redis_is_reached_over_tls_and_verified(tmp_path, monkeypatch):
    port, (authority, certificate, key) = free_port(), save_certificates(tmp_path)
    authority.rename(tmp_path / "ca.crt")
    tls = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    rendered = render_external(port, "--set", "redis.tls=true,redis.caSecret=authority")
    with charts_redis(tmp_path, port, "--port", 0, "--tls-port", port, *tls):
        assert await kept_bytes(rendered, tmp_path, monkeypatch)
        with pytest.raises(StoreError, match="certificate verify failed"):
            await kept_bytes(
                render_external(port, "--set", "redis.tls=true"), tmp_path, monkeypatch
            )

    cluster = rendered["RayService", "demo"]["spec"]["rayClusterConfig"]
    assert cluster["gcsFaultToleranceOptions"]["redisAddress"] == f"rediss://127.0.0.1:{port}"
    head = variables_of(pod_templates(rendered)[0], defaultdict(str))
    assert head["RAY_REDIS_CA_CERT"] == "/mnt/redis-ca/ca.crt"
    assert head["RAY_REDIS_SERVER_NAME"] == "127.0.0.1"


@pytest.mark.parametrize(
    ("value", "cure"), [("redis.tls=true", "redis.external"), ("redis.caSecret=a", "redis.tls")]
)
def test_tls_that_would_not_be_used_is_refused(value, cure):
    with pytest.raises(RuntimeError, match=f"Set {cure}"):
        render("--set", value)
