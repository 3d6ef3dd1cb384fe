"""Slow work on a request, kept off the event loop."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from hotstage.router.request import ApiError

Result = TypeVar("Result")


class ClassThreads:
    """A thread for each class, so that a flood of one class's work holds up no other's."""

    def __init__(self, name: str) -> None:
        self.waiting: Counter[str] = Counter()
        self._name = name
        self._threads: defaultdict[str, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(max_workers=1, thread_name_prefix=name)
        )

    async def run(self, traffic_class: str, places: int, work: Callable[[], Result]) -> Result:
        waiting = self.waiting[traffic_class]
        if waiting >= places:
            message = f"{waiting} {traffic_class} {self._name} wait to be read. Try again in 1 s."
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        self.waiting[traffic_class] += 1
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads[traffic_class], work)
        finally:
            self.waiting[traffic_class] -= 1
