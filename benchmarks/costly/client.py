"""Ways to send a request to a router's ports. Each returns a few words on how it ended."""

import contextlib
import json
import socket
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx

HOST = "127.0.0.1"
TIMEOUT_S = 300
SETTLE_S = 2.0  # For the router to read what was sent on connections that get no reply.
MAX_THREADS = 64
CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


class Client:
    def __init__(self, port: int, grpc_port: int) -> None:
        self._address, self._grpc_address = (HOST, port), f"{HOST}:{grpc_port}"
        self._http = httpx.Client(
            base_url=f"http://{HOST}:{port}", timeout=TIMEOUT_S, trust_env=False
        )

    def post(self, path: str, body: object, times: int = 1) -> str:
        """Sends a string as it is, and any other body as JSON."""
        content = (body if isinstance(body, str) else json.dumps(body)).encode()

        def send(_: int) -> str:
            return str(self._http.post(path, content=content).status_code)

        with ThreadPoolExecutor(MAX_THREADS) as threads:
            return _tally(threads.map(send, range(times)))

    def upload(self, content: bytes, tenant: str = "") -> str:
        """Returns the file's id."""
        response = self._http.post(
            "/v1/files",
            files={"file": ("f", content)},
            data={"purpose": "batch"},
            headers={"x-tenant": tenant},
        )
        return str(response.raise_for_status().json()["id"])

    def uploads(self, content: bytes, times: int) -> str:
        """Each is from a tenant of its own."""
        with ThreadPoolExecutor(MAX_THREADS) as threads:
            ids = list(threads.map(lambda n: self.upload(content, f"t{n}"), range(times)))
        return f"{len(ids)} stored"

    def batch(self, lines: Iterable[str]) -> str:
        """Cancels the batch a moment after its lines have been checked."""
        body = {"input_file_id": self.upload("\n".join(lines).encode())}
        created = self._http.post("/v1/batches", json=body | {"endpoint": "/v1/completions"})
        path = f"/v1/batches/{created.json()['id']}"
        self._status_after(path, "validating")
        time.sleep(SETTLE_S)
        self._http.post(f"{path}/cancel")
        return self._status_after(path, "cancelling")

    def raw(self, pieces: Iterable[bytes]) -> str:
        with socket.create_connection(self._address, TIMEOUT_S) as connection:
            with contextlib.suppress(OSError):
                for piece in pieces:
                    connection.sendall(piece)
            with contextlib.suppress(OSError):
                return connection.recv(12).decode().removeprefix("HTTP/1.1 ") or "closed"
        return "closed"

    def abandon(self, requests: Iterable[bytes]) -> str:
        """Sends each on a connection of its own, and reads nothing."""
        with contextlib.ExitStack() as connections:
            for request in requests:
                connection = socket.create_connection(self._address, TIMEOUT_S)
                connections.enter_context(connection)
                with contextlib.suppress(OSError):
                    connection.sendall(request)
            time.sleep(SETTLE_S)
        return "left open"

    def rpc(self, method: str, message: bytes, times: int = 1, gzip: bool = False) -> str:
        """Sends the calls at once, from several tenants."""
        path = method if "/" in method else f"/hotstage.v1.Inference/{method}"
        compression = grpc.Compression.Gzip if gzip else None
        with grpc.insecure_channel(self._grpc_address, CHANNEL_OPTIONS, compression) as channel:
            stub: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(path)
            tenants = ((("x-tenant", f"t{number % 4}"),) for number in range(times))
            calls = [stub.future(message, TIMEOUT_S, metadata) for metadata in tenants]
            return _tally(call.code().name for call in calls)

    def _status_after(self, path: str, passing_status: str) -> str:
        while (status := self._http.get(path).json()["status"]) == passing_status:
            time.sleep(0.3)
        return str(status)


def _tally(endings: Iterable[str]) -> str:
    counts = Counter(endings)
    return ", ".join(f"{n} x {end}" if counts.total() > 1 else end for end, n in counts.items())
