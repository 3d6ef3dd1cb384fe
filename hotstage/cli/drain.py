"""`hotstage drain`."""

import time
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from hotstage.client import admin_call
from hotstage.errors import SetupError

TIMEOUT_S = 600.0
POLL_INTERVAL_S = 0.2


def drain_worker(url: str, typed: str, *, undo: bool) -> None:
    name = _ask(url, "workers", typed, undo)

    def is_done(status: Any) -> bool:
        worker = next((one for one in status["workers"] if one["id"] == name), None)
        if worker is None:
            raise SetupError(f"{name} has stopped. The other workers have taken its requests.")
        is_empty = not (worker["running"] or worker["waiting"] or worker["kv_blocks_used"])
        return not worker["draining"] if undo else worker["draining"] and is_empty

    _wait(url, is_done, f"{name} is still draining. See `hotstage status`.")
    print(f"{name} takes requests again." if undo else f"{name} is empty, and takes no requests.")


def pause_class(url: str, typed: str, *, undo: bool) -> None:
    name = _ask(url, "classes", typed, undo)
    paused = f"The class {name} is paused. Requests that have started will finish."
    print(f"The class {name} runs again." if undo else paused)


def _ask(url: str, kind: str, name: str, undo: bool) -> str:
    path = f"/drain/{kind}/{quote(name, safe='')}"
    return str(admin_call(url, path, "DELETE" if undo else "PUT")["name"])


def _wait(url: str, is_done: Callable[[Any], bool], complaint: str) -> None:
    give_up_at = time.monotonic() + TIMEOUT_S
    while not is_done(admin_call(url, "/status")):
        if time.monotonic() > give_up_at:
            raise SetupError(complaint)
        time.sleep(POLL_INTERVAL_S)
