"""Several hosts on one machine, each with its own network, processes, name and temporary folder.

They share a switch in a network namespace that the test's own thread enters. It has no way out.
"""

import contextlib
import ctypes
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from hotstage.cluster import NO_REPORTS, TUNING
from hotstage.engine.backends.cpu.cache import cache_home
from tests.support.needs import lacking, program
from tests.support.server import TIMEOUT_S, wait_for

CLONE_NEWNET = 0x40000000
SWITCH = "10.77.0.1"
RAY_PORT = 6379
BIN = Path(sys.executable).parent


def ip(command):
    subprocess.run([program("ip"), *command.split()], check=True)


class Host:
    """Its /mnt is the folder that all share."""

    def __init__(self, number, folder, private, environment):
        self.address = f"10.77.0.{10 + number}"
        self._cable, self._private, self._environment = f"cable{number}", private, environment
        self._log = folder / f"host{number}.log"
        isolated = ["--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        init = ["bash", "-c", "sleep infinity & wait"]  # bash reaps the orphans.
        self._producer = psutil.Popen([program("unshare"), *isolated, *init])
        (self._init,) = wait_for(self._producer.children)
        wait_for(self._init.children)
        self.prefix = [
            "nsenter",
            f"--target={self._init.pid}",
            "--net",
            "--mount",
            "--uts",
            "--pid",
        ]
        self.prefix += [f"--wd={folder}", "env", *(f"{k}={v}" for k, v in environment.items())]
        ip(f"link add {self._cable} master switch up type veth peer eth0 netns {self._init.pid}")
        self.run(
            "bash",
            "-ec",
            f"ip addr add {self.address}/24 dev eth0; ip link set eth0 up; ip link set lo up;"
            f"hostname host{number}; mount -t tmpfs none {private}; mount --bind {folder} /mnt",
        )

    def run(self, *command):
        with self._log.open("a") as log:
            done = subprocess.run(
                [*self.prefix, *command], stdout=log, stderr=log, timeout=TIMEOUT_S
            )
        assert done.returncode == 0, self._log.read_text()

    def start_ray(self, head, group, cpus, *flags):
        is_head = head is self
        role = ["--head", f"--temp-dir={self._private}/ray"] if is_head else []
        role += [f"--port={RAY_PORT}" if is_head else f"--address={head.address}:{RAY_PORT}"]
        size = [f"--num-cpus={cpus}", "--object-store-memory=100000000"]
        named = [f"--node-ip-address={self.address}", f"--labels=hotstage-group={group}"]
        self.run(BIN / "ray", "start", *role, *size, *named, *flags)

    def cut_power(self):
        """No connection is closed: its peers just hear no more."""
        if self._producer.poll() is None:
            ip(f"link set {self._cable} down")
            self._init.kill()
            self._producer.wait(TIMEOUT_S)


@contextlib.contextmanager
def switched_network():
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as own_network:
        if libc.unshare(CLONE_NEWNET) != 0:
            lacking("the right to make network namespaces")
        try:
            ip("link set lo up")
            ip("link add switch up type bridge")
            ip(f"addr add {SWITCH}/24 dev switch")
            yield
        finally:
            assert libc.setns(own_network.fileno(), CLONE_NEWNET) == 0


@contextlib.contextmanager
def hosts(count, folder, variables=None):
    """Call it within `switched_network`."""
    with contextlib.ExitStack() as stack:
        private = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))  # A short path.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        environment = NO_REPORTS | TUNING | (variables or {})
        environment |= {"HOME": folder, "TMPDIR": private, "XDG_CACHE_HOME": cache_home()}
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        environment |= {"PATH": f"{BIN}:{os.environ['PATH']}"}
        made = []
        for number in range(count):
            made.append(Host(number, folder, private, environment))
            stack.callback(made[-1].cut_power)
        yield made
