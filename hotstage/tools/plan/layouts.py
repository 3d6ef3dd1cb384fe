"""Searches every layout at once, each in a process of its own."""

import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from typing import NamedTuple

from hotstage.tools.plan.fleet import Demand, Fleet, Layout, Setup
from hotstage.tools.plan.replay import ReplayOutcome
from hotstage.tools.plan.result import TriedFleet
from hotstage.tools.plan.search import Found, smallest_fleet
from hotstage.tools.report.terminal import progress_bar


class Searched(NamedTuple):
    layout: Layout
    smallest: Found | None
    attempts: list[TriedFleet]


def search_layouts(layouts: list[Layout], demand: Demand, setup: Setup) -> list[Searched]:
    """The smallest fleet of each layout, in the order of `layouts`."""
    die_quietly_on_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    spawning = multiprocessing.get_context("spawn")
    processes = ProcessPoolExecutor(len(layouts), spawning, die_quietly_on_ctrl_c)
    with processes, progress_bar() as progress:
        task = progress.add_task(f"Simulating {', '.join(layouts)}", total=len(layouts))
        searches = [processes.submit(_search, layout, demand, setup) for layout in layouts]
        for search in as_completed(searches):
            layout, smallest, _ = search.result()
            progress.console.print(f"{layout}: {smallest.fleet if smallest else 'none found'}")
            progress.advance(task)
    return [search.result() for search in searches]


def _search(layout: Layout, demand: Demand, setup: Setup) -> Searched:
    attempts = []

    def watch(fleet: Fleet, part: Demand, outcome: ReplayOutcome) -> None:
        attempt = TriedFleet(
            layout=layout,
            fleet=str(fleet),
            gpus=fleet.gpus,
            requests=len(part.calls),
            backlog=len(part.backlog),
            shortfall=outcome.shortfall,
        )
        attempts.append(attempt)

    return Searched(layout, smallest_fleet(layout, demand, setup, watch), attempts)
