"""`hotstage serve --address` on hosts of the test's own, and a caller of its routers."""

import subprocess

import httpx
import openai
import psutil

from tests.support.hosts import RAY_PORT
from tests.support.server import HOTSTAGE, wait_for


def serve_on(head, log, *flags):
    """Returns the launcher, once it serves."""
    joining = ["--address", f"{head.address}:{RAY_PORT}", "--host", "0.0.0.0", "--device", "cpu"]
    folders = ["--state-dir", "state", "--files-dir", "files"]
    with log.open("w") as output:
        command = [*head.prefix, *HOTSTAGE, "serve", *joining, *folders, *flags]
        launcher = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    wait_for(lambda: "curl" in log.read_text() or launcher.poll() is not None)
    assert launcher.poll() is None, log.read_text()
    return launcher


class Router:
    def __init__(self, host):
        self.url = f"http://{host.address}:8000"
        direct = httpx.Client(trust_env=False, timeout=120)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="sk-app", max_retries=0, http_client=direct
        )
        self._http = direct

    def operate(self, method, path):
        response = self._http.request(
            method, self.url + path, headers={"authorization": "Bearer boss"}
        )
        return response.raise_for_status().json()

    def status(self):
        return self.operate("GET", "/status")

    def begin(self, seed, tokens=300, key="sk-app"):
        """Returns once the call has been taken."""
        chunks = self.client.with_options(api_key=key).completions.create(
            model="tiny",
            prompt="Hi",
            seed=seed,
            max_tokens=tokens,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        return (chunk.choices[0].text for chunk in chunks)

    def ask(self, seed, **options):
        return "".join(self.begin(seed, **options))
