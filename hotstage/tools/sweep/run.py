"""Runs a sweep from its flags to its files."""

import asyncio
import contextlib
import itertools
from dataclasses import asdict, replace
from pathlib import Path

from rich.progress import Progress

from hotstage.config.policy.load import load_config
from hotstage.config.policy.types import Route, Slo
from hotstage.errors import SetupError
from hotstage.tools.load.generator import Run
from hotstage.tools.report.document import Section, number, share
from hotstage.tools.report.files import prepare_folder, write_csv, write_html, write_json
from hotstage.tools.report.terminal import print_sections, progress_bar
from hotstage.tools.sweep.analysis import judge
from hotstage.tools.sweep.baseline import (
    RESULT_FILE,
    Change,
    check_comparable,
    compare,
    counterpart,
    read_baseline,
)
from hotstage.tools.sweep.options import SweepOptions
from hotstage.tools.sweep.result import Curve, Method, Point, SweepResult
from hotstage.tools.sweep.sections import sections_of
from hotstage.tools.sweep.servers import Subject, connect, measure_template, unusable
from hotstage.tools.sweep.summary import Alone, summarise
from hotstage.tools.sweep.trial import LONGEST, Trial
from hotstage.tools.sweep.workload import choose_workload

DEFAULT_SECONDS = 40.0
QUICK_S = 100.0  # For all the load; start-up and the report need the rest of two minutes.
MIN_SECONDS = 1.0
# Fractions of the window's length: for requests sent alone, and to wait for the first answer.
ALONE = 0.5
FIRST_ANSWER = 1.0
SETTLE_S = 0.3  # For the server to drop what was cut off.


class Sweep:
    """Measures each server at each load, and then writes the report."""

    def __init__(self, options: SweepOptions) -> None:
        self._options = options
        self._policy = load_config(options.config).policy
        self._baseline = read_baseline(options.baseline) if options.baseline else None
        self._seconds = _seconds_a_point(options)
        self._points: list[tuple[Subject, list[Point]]] = []
        prepare_folder(options.out)

    async def run(self) -> bool:
        """Returns whether there is a regression. If interrupted, it reports the points so far."""
        options = self._options
        async with contextlib.AsyncExitStack() as stack:
            subjects = [await stack.enter_async_context(connect(u, options)) for u in options.urls]
            self._choose_method(subjects)
            try:
                with progress_bar() as progress:
                    progress.add_task("Connecting", total=len(subjects) * len(options.loads))
                    for subject in subjects:
                        await self._measure(subject, progress)
            except (SetupError, asyncio.CancelledError):
                self._baseline = None
                if self._points:
                    self._report()
                raise
        return any(change.is_regression for change in self._report())

    def _choose_method(self, subjects: list[Subject]) -> None:
        options = self._options
        routes = self._policy.all_routes()
        if options.config is None:
            routes = next(filter(None, map(_routes_of, subjects)), routes)
        by_name = {route.name: route for route in routes}
        if options.route not in by_name:
            raise SetupError(
                f"No route is named {options.route}. Give one of: {', '.join(by_name)}."
            )
        self._route, self._routes = by_name[options.route], routes
        self._workload = choose_workload(options, replace(self._policy, routes=tuple(routes)))
        self._method = Method(
            axis=options.axis,
            workload=self._workload.name,
            backlog=options.backlog,
            route=options.route,
            targets=self._route.slo.stated(),
        )
        if self._baseline:
            check_comparable(self._baseline, self._method, options.loads)

    async def _measure(self, subject: Subject, progress: Progress) -> None:
        options, [task] = self._options, progress.task_ids
        progress.update(task, description=f"{subject.url}: one request at a time")
        alone = await self._measure_alone(subject)
        points: list[Point] = []
        for load in options.loads:
            stage = f"{subject.url}: {options.axis} {load:g}"
            progress.update(task, description=stage)
            await asyncio.sleep(SETTLE_S)
            trial = Trial(subject.server, self._workload, self._seconds)
            recording = await trial.record(options.axis, load, options.backlog)
            if not points:
                self._points.append((subject, points))
            points.append(
                point := summarise(recording, load, self._route.slo, alone, options.price)
            )
            rate, good = number(point.output_tokens_per_s), share(point.good_share)
            progress.console.print(f"{stage}: {rate} tokens/s, {good} good")
            progress.advance(task)

    async def _measure_alone(self, subject: Subject) -> Alone:
        timeout_s = self._seconds * FIRST_ANSWER if self._options.quick else DEFAULT_SECONDS
        await measure_template(subject, self._route.name, timeout_s)
        run = Run(subject.server)
        caller = asyncio.create_task(run.send_in_turn(itertools.cycle(self._workload.calls)))
        await asyncio.wait([caller], timeout=self._seconds * ALONE)
        caller.cancel()
        await asyncio.wait([caller])
        answered = [reply for reply in run.replies if reply.token_times]
        if not answered and run.replies[0].error:
            raise unusable(subject.url, run.replies[0].error)
        return Alone.of(answered)

    def _report(self) -> list[Change]:
        options = self._options
        curves = [
            Curve(
                url=subject.url,
                model=subject.model,
                decoders=subject.decoders,
                points=points,
                verdict=judge(points, options.axis, self._route.slo),
            )
            for subject, points in self._points
        ]
        result = SweepResult(version=1, method=self._method, seconds=self._seconds, curves=curves)
        baseline = self._baseline
        changes = [compare(counterpart(baseline, c), c) for c in curves] if baseline else []
        _save(result, sections_of(result, self._route, self._routes, changes), options.out)
        return changes


def _save(result: SweepResult, sections: list[Section], out: Path) -> None:
    write_json(out / RESULT_FILE, result)
    rows = [{"url": c.url, "model": c.model} | asdict(p) for c in result.curves for p in c.points]
    write_csv(out / "sweep.csv", rows)
    write_html(out / "report.html", "Hotstage sweep", sections)
    print_sections(sections)
    print(f"The plots and every figure are in {out / 'report.html'}")


def _seconds_a_point(options: SweepOptions) -> float:
    if not options.quick:
        return options.seconds or DEFAULT_SECONDS
    if options.seconds:
        raise SetupError("Give only one of --quick and --seconds.")
    points = len(options.loads)
    available_s = QUICK_S / len(options.urls) - points * SETTLE_S
    seconds = available_s / (FIRST_ANSWER + ALONE + points * LONGEST)
    if seconds < MIN_SECONDS:
        raise SetupError("--quick has no time for so many points. Give fewer, or give --seconds.")
    return min(round(seconds, 1), DEFAULT_SECONDS / 2)


def _routes_of(subject: Subject) -> list[Route]:
    return [
        Route(
            name=route["name"],
            traffic_class=route["class"],
            slo=Slo(**route["targets"]),
            on_overload=route.get("on_overload", "queue"),
        )
        for route in subject.status.get("routes", ())
    ]
