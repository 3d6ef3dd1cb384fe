"""Who may reach the chart's pods, and which pods get calls."""

import asyncio
import subprocess
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.chart import pod_templates, render
from tests.support.local import local_cluster, until
from tests.support.stores import free_port
from tests.support.tls import save_certificates

NAME, COMPONENT = "app.kubernetes.io/name", "app.kubernetes.io/component"
# As KubeRay 1.7 labels its operator.
FROM_HELM = {NAME: "kuberay-operator", COMPONENT: "kuberay-operator"}
FROM_KUSTOMIZE = {NAME: "kuberay", COMPONENT: "kuberay-operator"}
PROMETHEUS = {NAME: "prometheus"}
SCRAPED = "podMonitor.enabled=true,networkPolicy.clients[0].podSelector.matchLabels.app=shop"


def selects(selector, labels):
    expressions = selector.get("matchExpressions", [])
    assert all(one["operator"] == "In" for one in expressions)
    has_values = all(labels.get(one["key"]) in one["values"] for one in expressions)
    return has_values and selector.get("matchLabels", {}).items() <= labels.items()


def admits(policy, port, namespace, labels):
    """Whether a pod in another namespace than the release's may connect."""
    namespace_labels = {"kubernetes.io/metadata.name": namespace}
    return any(
        selects(peer["namespaceSelector"], namespace_labels)
        and selects(peer["podSelector"], labels)
        for rule in policy["spec"]["ingress"]
        if "ports" not in rule or {"port": port} in rule["ports"]
        for peer in rule["from"]
        if "namespaceSelector" in peer
    )


@pytest.mark.parametrize("labels", [FROM_HELM, FROM_KUSTOMIZE])
def test_the_operator_reaches_the_dashboard_however_it_was_installed(labels):
    policy = render()["NetworkPolicy", "demo-inside"]
    for namespace in ("default", "ray-system", "kuberay-system"):
        assert admits(policy, 8265, namespace, labels)
    assert not admits(policy, 6379, "default", labels)
    assert not admits(policy, 8265, "default", {NAME: "kuberay"})  # Any pod of another Ray.

    policy = render("--set", "networkPolicy.operatorNamespace=ops")["NetworkPolicy", "demo-inside"]
    assert admits(policy, 8265, "ops", labels)
    assert not admits(policy, 8265, "default", labels)


@pytest.mark.parametrize(
    ("values", "admitted"),
    [
        ("allowAnonymous=false", ["monitoring", "other"]),
        ("podMonitor.enabled=false", []),
        ("allowAnonymous=true", []),
        ("allowAnonymous=true,networkPolicy.prometheusNamespace=monitoring", ["monitoring"]),
    ],
)
def test_prometheus_scrapes_though_it_is_not_among_the_clients(values, admitted):
    policy = render("--set", SCRAPED, "--set", values)["NetworkPolicy", "demo-api"]
    namespaces = ["monitoring", "other"]
    assert [one for one in namespaces if admits(policy, 8000, one, PROMETHEUS)] == admitted
    assert not admits(policy, 9000, "monitoring", PROMETHEUS)
    assert not admits(policy, 8000, "monitoring", {NAME: "grafana"})


def test_kuberays_own_service_leads_only_to_routers():
    rendered = render()
    (port,) = rendered["RayService", "demo"]["spec"]["serveService"]["spec"]["ports"]
    assert port["name"] == "serve"  # KubeRay replaces a port of any other name with its own.
    targets = [
        pod["metadata"]["labels"][COMPONENT]
        for pod in pod_templates(rendered)
        for offered in pod["spec"]["containers"][0].get("ports", [])
        if offered["name"] == port["targetPort"]
    ]
    assert targets == ["router"]


async def test_a_worker_is_ready_only_while_ray_and_a_router_are():
    probe = pod_templates(render())[-1]["spec"]["containers"][0]["readinessProbe"]
    _, flag, script, *arguments = probe["exec"]["command"]
    assert arguments == ["52365", "demo-api", "8000"]

    async def complaint(agent_port, service_port):
        command = [sys.executable, flag, script, str(agent_port), "127.0.0.1", str(service_port)]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
        assert bool(done.returncode) == bool(done.stderr)
        return done.stderr

    async def healthy(request):
        return web.Response()

    agent = web.Application()
    agent.router.add_get("/api/healthz", healthy)
    async with TestServer(agent, host="127.0.0.1") as server:
        assert not await complaint(server.port, server.port)
        assert "No router is ready" in await complaint(server.port, free_port())
        assert "Ray is not healthy" in await complaint(free_port(), server.port)


@pytest.mark.parametrize("has_tls", [False, True])
async def test_a_router_starts_once_its_cluster_has_had_every_worker(
    tiny, tmp_path, monkeypatch, has_tls
):
    monkeypatch.setenv("HOTSTAGE_API_KEY", "sk-caller")
    monkeypatch.setenv("HOTSTAGE_ADMIN_KEY", "sk-admin")
    _, certificate, key = save_certificates(tmp_path)
    options = {"tls_cert": certificate, "tls_key": key} if has_tls else {}
    rendered = render("--set", f"tlsSecret={'tls' if has_tls else ''}")
    probe = pod_templates(rendered)[1]["spec"]["containers"][0]["startupProbe"]
    _, flag, script, url, marks, needed = probe["exec"]["command"]

    async def complaint(ray_cluster):
        here = url.replace("8000", str(cluster.router.settings.port))
        done = await asyncio.to_thread(
            subprocess.run,
            [
                sys.executable,
                flag,
                script,
                here,
                marks.replace("/mnt/state", str(tmp_path)),
                needed,
            ],
            env={"RAY_CLUSTER_NAME": ray_cluster, "HOTSTAGE_ADMIN_KEY": "sk-admin"},
            capture_output=True,
            text=True,
        )
        assert bool(done.returncode) == bool(done.stderr)
        return done.stderr

    async with local_cluster(tiny, **options) as cluster:
        assert not await complaint("old")
        await cluster.workers["decode"].stop()
        await until(lambda: not cluster.router.core.pool("decode"))
        assert cluster.router.outage is None
        assert await complaint("new") == "Only 1 of 2 workers have started.\n"
        assert not await complaint("old")
    assert "does not answer yet" in await complaint("new")
