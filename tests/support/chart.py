"""The Helm chart as rendered, and a real API server on loopback."""

import base64
import contextlib
import json
import re
import subprocess
from pathlib import Path

import httpx
import yaml

from tests.support.needs import data_file, program
from tests.support.server import wait_for
from tests.support.stores import free_port
from tests.support.tls import save_certificates

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "chart"


def helm(verb, *flags, release="demo"):
    command = [program("helm"), verb, release, CHART, "--set", "image=hotstage:test", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def render(*flags):
    """By kind and name."""
    objects = filter(None, yaml.safe_load_all(helm("template", *flags)))
    return {(one["kind"], one["metadata"]["name"]): one for one in objects}


def pod_templates(rendered):
    cluster = rendered["RayService", "demo"]["spec"]["rayClusterConfig"]
    return [group["template"] for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]]


def variables_of(pod, secrets):
    """As the kubelet would set them, from the values of the Secret's keys."""
    variables = {}
    for one in pod["spec"]["containers"][0]["env"]:
        if source := one.get("valueFrom"):
            variables[one["name"]] = secrets[source["secretKeyRef"]["key"]]
        else:
            variables[one["name"]] = expanded(one["value"], variables)
    return variables


def expanded(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], text)


def generated_secrets(rendered):
    data = rendered["Secret", "demo"]["data"]
    return {key: base64.b64decode(value).decode() for key, value in data.items()}


@contextlib.contextmanager
def api_server(folder):
    """Yields a client. KubeRay's RayService is defined, and `folder` has a kubeconfig."""
    etcd_url, peer_url = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, (_, certificate, key) = free_port(), save_certificates(folder)
    url = f"https://127.0.0.1:{port}"
    (folder / "tokens.csv").write_text("token,admin,admin,system:masters\n")
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": etcd_url,
        "advertise-client-urls": etcd_url,
        "listen-peer-urls": peer_url,
    }
    server = {
        "etcd-servers": etcd_url,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "cert-dir": folder,
        "token-auth-file": folder / "tokens.csv",
        "service-account-issuer": url,
        "service-account-key-file": certificate,
        "service-account-signing-key-file": key,
        "service-cluster-ip-range": "10.0.0.0/24",
        "disable-admission-plugins": "ServiceAccount",  # No controller is here to make one.
    }
    config = {
        "clusters": [{"name": "a", "cluster": {"server": url, "insecure-skip-tls-verify": True}}],
        "users": [{"name": "a", "user": {"token": "token"}}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "current-context": "a",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    headers = {"authorization": "Bearer token"}
    with (
        running("etcd", etcd, folder),
        running("kube-apiserver", server, folder) as process,
        httpx.Client(
            base_url=url, headers=headers, verify=False, trust_env=False, timeout=60
        ) as api,
    ):
        wait_for(lambda: process.poll() is not None or _answers(api, "/api/v1/namespaces/default"))
        assert process.poll() is None, (folder / "kube-apiserver.log").read_text()
        crd = yaml.load(data_file("schemas/ray.io_rayservices.yaml").read_text(), yaml.CSafeLoader)
        definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        api.post(definitions, json=crd).raise_for_status()
        wait_for(lambda: _answers(api, "/apis/ray.io/v1/rayservices"))
        yield api


@contextlib.contextmanager
def running(name, flags, folder):
    command = [program(name), *(f"--{flag}={value}" for flag, value in flags.items())]
    with (
        (folder / f"{name}.log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def _answers(api, path):
    with contextlib.suppress(httpx.TransportError):
        return api.get(path).is_success
