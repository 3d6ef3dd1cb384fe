"""`hotstage status`."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from hotstage.client import admin_call
from hotstage.errors import SetupError
from hotstage.tools.report.document import duration

INTERVAL_S = 1.0
TARGETS = {"ttft_s": "ttft", "tpot_s": "tpot", "max_gap_s": "max gap", "completion_s": "completion"}

Status = dict[str, Any]


def show_status(url: str, *, watch: bool) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 120
    first = _view(admin_call(url, "/status"))
    if not watch:
        console.print(first)
        return
    with contextlib.suppress(KeyboardInterrupt), Live(first, console=console) as live:
        while True:
            time.sleep(INTERVAL_S)
            try:
                live.update(_view(admin_call(url, "/status")))
            except SetupError as error:  # The router may be restarting.
                live.update(Text(str(error), "red"))


def _view(status: Status) -> Group:
    parts: list[RenderableType] = [*_headlines(status)]
    routes = ["route", "class", "requests", "good", *TARGETS.values()]
    parts.append(_table(routes, map(_route, status["routes"])))
    parts.append(Text(" The last minute, at each route's percentile / the target enforced.", "dim"))
    pools = ["pool", "workers", "needed", "busy", "batch", "knee", "step / predicted", "tokens/s"]
    parts.append(_table(pools, map(_pool, status["pools"])))
    classes = ["class", "waiting", "prefilling", "decoding", ""]
    parts.append(_table(classes, map(_class, status["classes"])))
    workers = ["worker", "host", "running", "waiting", "KV", ""]
    rows = [*map(_worker, status["workers"]), *map(_starting_worker, status["starting"])]
    parts.append(_table(workers, rows))
    if status["pairs"]:
        pairs = ["KV from", "to", "transport", "transfers", "MB/s"]
        parts.append(_table(pairs, map(_pair, status["pairs"])))
    return Group(*parts)


def _headlines(status: Status) -> Iterator[Text]:
    routers = ", ".join(f"{one['id']} (policy {one['policy_hash']})" for one in status["routers"])
    exact = "exact" if status["exact"] else "not exact"
    yield Text(f"{status['model']}: {exact}; workers lost: {status['workers_lost']}", "bold")
    yield Text(f"Routers: {routers}")
    if status["outage"]:
        yield Text(f"{status['outage']}.", "red")
    for pair in status["unusable_pairs"]:
        yield Text(f"{pair['to']} takes no KV from {pair['from']}: {pair['reason']}", "yellow")
    if status["refused_edit"]:
        yield Text(f"An edit of the policy was refused. {status['refused_edit']}", "yellow")


def _table(columns: list[str], rows: Iterable[list[str | Text]]) -> Table:
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, title=" ")
    for row in rows:
        table.add_row(*row)
    return table


def _route(route: Status) -> list[str | Text]:
    recent, targets = route["last_minute"], route["targets"]
    good = Text("-")
    if (attainment := recent["attainment"]) is not None:
        is_met = attainment * 100 >= targets["percentile"]
        good = Text(f"{attainment:.0%}", "green" if is_met else "red")
    enforced = recent["targets"]
    latencies = (f"{duration(recent[name])} / {duration(enforced.get(name))}" for name in TARGETS)
    return [route["name"], route["class"], str(recent["requests"]), good, *latencies]


def _pool(pool: Status) -> list[str | Text]:
    scales = pool["max_workers"] > pool["min_workers"]
    limits = f" ({pool['min_workers']} to {pool['max_workers']})" if scales else ""
    return [
        pool["role"],
        f"{pool['workers']}{limits}",
        f"{pool['demand']:.1f}",
        f"{pool['busy']:.0%}",
        f"{pool['batch_size']:.1f}" if pool["batch_size"] else "-",
        f"{pool['knee']:.0f}",
        f"{duration(pool['step_s'])} / {duration(pool['predicted_step_s'])}",
        f"{pool['tokens_per_second']:.0f}",
    ]


def _class(queue: Status) -> list[str | Text]:
    decoding = queue["open"] - queue["waiting"] - queue["prefilling"]
    counts = map(str, (queue["waiting"], queue["prefilling"], decoding))
    return [queue["name"], *counts, "paused" if queue["paused"] else ""]


def _worker(worker: Status) -> list[str | Text]:
    counts = (str(worker["running"]), str(worker["waiting"]))
    kv = f"{worker['kv_blocks_used'] / worker['kv_blocks_total']:.0%}"
    return [worker["id"], worker["host"], *counts, kv, "draining" if worker["draining"] else ""]


def _starting_worker(worker: Status) -> list[str | Text]:
    state = f"starting for {duration(worker['elapsed_s'])}: {worker['stage']}"
    return [worker["id"], worker["host"], "-", "-", "-", state]


def _pair(pair: Status) -> list[str | Text]:
    speed = f"{pair['bytes_per_second'] / 1e6:.0f}"
    return [pair["from"], pair["to"], pair["transport"], str(pair["transfers"]), speed]
