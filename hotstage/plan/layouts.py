"""Searches every layout at once, each in a process of its own."""

import multiprocessing
import signal
from functools import partial
from typing import NamedTuple

from hotstage.plan.fleet import Demand, Fleet, Layout, Setup
from hotstage.plan.replay import Outcome
from hotstage.plan.result import Attempt
from hotstage.plan.search import Found, smallest_fleet
from hotstage.report.terminal import progress_bar


class Searched(NamedTuple):
    layout: Layout
    smallest: Found | None
    attempts: list[Attempt]


def search_layouts(layouts: list[Layout], demand: Demand, setup: Setup) -> list[Searched]:
    """In the order given."""
    searches = {}
    leave_ctrl_c_to_us = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
    processes = multiprocessing.get_context("spawn").Pool(len(layouts), leave_ctrl_c_to_us)
    with processes, progress_bar() as progress:
        task = progress.add_task(f"Simulating {', '.join(layouts)}", total=len(layouts))
        for done in processes.imap_unordered(partial(_search, demand, setup), layouts):
            searches[done.layout] = done
            fleet = done.smallest.fleet if done.smallest else "none found"
            progress.console.print(f"{done.layout}: {fleet}")
            progress.advance(task)
    return [searches[layout] for layout in layouts]


def _search(demand: Demand, setup: Setup, layout: Layout) -> Searched:
    attempts = []

    def watch(fleet: Fleet, part: Demand, outcome: Outcome) -> None:
        attempt = Attempt(
            layout=layout,
            fleet=str(fleet),
            gpus=fleet.gpus,
            requests=len(part.calls),
            backlog=len(part.backlog),
            shortfall=outcome.shortfall,
        )
        attempts.append(attempt)

    return Searched(layout, smallest_fleet(layout, demand, setup, watch), attempts)
