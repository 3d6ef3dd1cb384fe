"""Bounds the connections on which the router waits for its caller.

Such a connection is idle, is partway through a request, or has a reply that is not being read.
Opening one needs no key, so no tenant's budget covers it. When they hold too much, the one that
has been silent longest is closed: a caller that is sending, or being answered, is never the first.
"""

import asyncio
from collections import OrderedDict

MAX_WAITING_BYTES = 48 << 20


class WaitingConnections:
    """The connections that wait for their callers, with the memory that each one holds."""

    def __init__(self) -> None:
        self._sizes: OrderedDict[asyncio.Transport, int] = OrderedDict()  # Longest silent first.
        self._total_bytes = 0

    def add(self, transport: asyncio.Transport, size_bytes: int) -> None:
        """Records that the caller has just been heard from, and closes others to make room."""
        self.remove(transport)
        self._sizes[transport] = size_bytes
        self._total_bytes += size_bytes
        while self._total_bytes > MAX_WAITING_BYTES:
            self.close_longest_silent()

    def remove(self, transport: asyncio.Transport) -> None:
        self._total_bytes -= self._sizes.pop(transport, 0)

    def close_longest_silent(self) -> bool:
        """Returns False if no connection is waiting."""
        if not self._sizes:
            return False
        transport, size_bytes = self._sizes.popitem(last=False)
        self._total_bytes -= size_bytes
        transport.abort()
        return True
