"""`hotstage serve` as a user runs it."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.request

import openai
import psutil

HOTSTAGE = [sys.executable, "-m", "hotstage"]
TIMEOUT_S = 300


def wait_for(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)
    return result


class Server:
    def __init__(self, process, log):
        self.process = process
        self._log = log
        wait_for(lambda: "curl" in self.output or process.poll() is not None)
        assert process.poll() is None, self.output
        self.url = re.search(r"HTTP +(\S+)/v1", self.output)[1]
        self.grpc_address = re.search(r"gRPC +(\S+)", self.output)[1]
        key = os.environ.get("HOTSTAGE_API_KEY", "none")
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)
        self.model = self.client.models.list().data[0].id

    @property
    def output(self):
        return self._log.read_text()

    def get(self, path):
        with urllib.request.urlopen(self.url + path) as response:
            return response.read().decode()

    def status(self):
        return json.loads(self.get("/status"))

    def total(self, field):
        return sum(worker[field] for worker in self.status()["workers"])

    def kill(self):
        """Every process of the cluster at once, as a power cut would."""
        processes = [self.process, *self.process.children(recursive=True)]
        scratch = processes[1].environ()["TMPDIR"]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait(TIMEOUT_S)
        if os.path.basename(scratch).startswith("hotstage-"):
            shutil.rmtree(scratch, ignore_errors=True)

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)  # As a terminal does: to the whole group.
        return self.process.wait(TIMEOUT_S)


@contextlib.contextmanager
def serving(folder, *flags, under=()):
    log = folder / "output.txt"
    ports = ["--port", "0", "--grpc-port", "0"]
    command = [*under, *HOTSTAGE, "serve", *ports, "--state-dir", folder / "state", *flags]
    with log.open("w") as output:
        process = psutil.Popen(
            command, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        yield Server(process, log)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)
            process.wait(TIMEOUT_S)
