"""What the router's and the workers' loops share."""

import asyncio
import socket
from typing import Generic, TypeVar

Item = TypeVar("Item")

# A link's messages are bounded by the requests that its router admits, not by gRPC's 4 MB.
LINK_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int) -> socket.socket:
    return socket.create_server(
        (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
    )


class Mailbox(Generic[Item]):
    """A queue whose one reader takes all that has piled up, so a busy loop sends fewer messages."""

    def __init__(self) -> None:
        self._items: list[Item] = []
        self._has_items = asyncio.Event()

    def put(self, item: Item) -> None:
        self._items.append(item)
        self._has_items.set()

    async def take_all(self) -> list[Item]:
        await self._has_items.wait()
        self._has_items.clear()
        items, self._items = self._items, []
        return items
