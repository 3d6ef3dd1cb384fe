"""Sends each case to a router, and prints the router's peak growth and its longest stall."""

import resource

from benchmarks.costly.cases import all_cases, warm_up
from benchmarks.costly.client import Client
from benchmarks.costly.processes import measured_router
from benchmarks.table import print_table
from hotstage.progress import announce


def report(words: list[str]) -> None:
    """With `words`, only the cases whose names contain one of them are sent."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    rows = []
    with measured_router() as (settings, take_cost):
        client = Client(settings.port, settings.grpc_port)
        warm_up(client)
        take_cost()
        for name, send in all_cases(client).items():
            if not words or any(word in name for word in words):
                announce(f"Sending {name}")
                ending, cost = send(), take_cost()
                figures = (cost.growth_bytes / 1e6, cost.stall_s * 1000, cost.own_stall_s * 1000)
                rows.append([name, ending, *(f"{figure:.0f}" for figure in figures)])
    title = "The router's peak growth, and its most CPU time between two turns of its event loop."
    print_table(title, ["", "ending", "MB", "stall, ms", "loop's own"], rows)
