"""What a worker's process gets from its pod: the driver's folder, and the right to lock memory."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.chart import CHART, DEPLOY, pod_templates, render
from tests.support.needs import lacking, program

GKE_LIBRARIES = "/usr/local/nvidia/lib64"
CAP_IPC_LOCK = 1 << 14
# In place of `ray start`: a child of a child, as a worker is, shows what it has inherited.
SHOW = """sh -c 'sh -c "cat /proc/self/status; printenv LD_LIBRARY_PATH"'"""


def worker_pod(*flags):
    pod = pod_templates(render(*flags))[-1]
    (container,) = pod["spec"]["containers"]
    return pod, container, {one["name"]: one.get("value") for one in container["env"]}


def test_the_drivers_folder_on_gke_is_searched_unless_the_values_name_another():
    assert f"LD_LIBRARY_PATH={GKE_LIBRARIES}" in (DEPLOY / "Dockerfile").read_text()
    assert worker_pod()[2]["LD_LIBRARY_PATH"] == GKE_LIBRARIES
    assert worker_pod("--set", "env.LD_LIBRARY_PATH=/opt/lib")[2]["LD_LIBRARY_PATH"] == "/opt/lib"


def test_a_pod_without_ipc_lock_keeps_kuberays_own_command():
    pod, container, _ = worker_pod()
    assert "command" not in container
    assert "ray.io/overwrite-container-cmd" not in pod["metadata"]["annotations"]


@pytest.fixture
def image_folder():
    """Stands for the image's /usr/local/bin, after the Dockerfile's own step."""
    if os.getuid() != 0:
        lacking("root, to start a process as another user")
    (step,) = re.findall(r"&& (cp /usr/bin/setpriv .*)", (DEPLOY / "Dockerfile").read_text())
    program("setcap")
    with tempfile.TemporaryDirectory() as folder:  # Another user cannot enter pytest's own.
        Path(folder).chmod(0o755)
        subprocess.run(step.replace("/usr/local/bin", folder), shell=True, check=True)
        yield folder


def run_as_in_a_container(command, variables, capabilities):
    """As runc does: uid 1000, no new privileges, and only these capabilities until the exec."""
    limits = ["--reuid=1000", "--regid=1000", "--clear-groups", "--no-new-privs"]
    limits.append(",".join(["--bounding-set=-all", *(f"+{name.lower()}" for name in capabilities)]))
    expanded = [re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], word) for word in command]
    environment = {
        "PATH": os.defpath,
        "LD_LIBRARY_PATH": variables["LD_LIBRARY_PATH"],
        "KUBERAY_GEN_RAY_START_CMD": SHOW,
    }
    return subprocess.run(
        [program("setpriv"), *limits, *expanded], env=environment, capture_output=True, text=True
    )


def effective_capabilities(result):
    return int(re.search(r"CapEff:\s+(\w+)", result.stdout)[1], 16)


def test_the_rdma_examples_workers_inherit_ipc_lock_as_uid_1000_or_the_pod_fails(image_folder):
    pod, container, variables = worker_pod("--values", CHART / "examples/rdma.yaml")
    assert pod["metadata"]["annotations"]["ray.io/overwrite-container-cmd"] == "true"
    added = container["securityContext"]["capabilities"]["add"]
    command = [word.replace("/usr/local/bin", image_folder) for word in container["command"]]

    plain = run_as_in_a_container(["bash", "-c", SHOW], variables, added)
    assert effective_capabilities(plain) == 0

    started = run_as_in_a_container(command, variables, added)
    assert effective_capabilities(started) == CAP_IPC_LOCK, started.stderr
    assert re.search(r"Uid:\s+1000", started.stdout)
    assert started.stdout.splitlines()[-1] == GKE_LIBRARIES

    refused = run_as_in_a_container(command, variables, capabilities=[])
    assert refused.returncode != 0
    assert "Operation not permitted" in refused.stderr
