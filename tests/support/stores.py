"""A real Redis server on loopback, and a clock that only a test moves."""

import contextlib
import socket
import subprocess
import time

import redis

from tests.support.needs import program
from tests.support.server import wait_for


class Clock:
    def __init__(self):
        self._start, self.ahead_s = time.time(), 0

    def __call__(self):
        return self._start + self.ahead_s


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def redis_server(folder, port=None):
    """Yields its URL. Started again in the same folder, it has the same data."""
    port = port or free_port()
    address = ["--bind", "127.0.0.1", "--port", str(port), "--requirepass", "SECRET"]
    command = [program("redis-server"), *address, "--appendonly", "yes", "--save", ""]
    url = f"redis://:SECRET@127.0.0.1:{port}/0"
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: process.poll() is not None or _answers(url))
            assert process.poll() is None
            yield url
        finally:
            process.terminate()


def _answers(url):
    with contextlib.suppress(redis.RedisError), redis.Redis.from_url(url) as client:
        return client.ping()
