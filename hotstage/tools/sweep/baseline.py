"""Compares a sweep with an earlier one."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from hotstage.errors import SetupError
from hotstage.tools.load.rows import read_text
from hotstage.tools.report.document import number
from hotstage.tools.report.files import check_saved
from hotstage.tools.sweep.result import Curve, Method, Point, SweepResult

RESULT_FILE = "sweep.json"
TOLERANCE = 0.1


@dataclass(frozen=True, slots=True)
class Change:
    sentences: list[str]
    is_regression: bool


def read_baseline(path: Path) -> SweepResult:
    path = path / RESULT_FILE if path.is_dir() else path
    try:
        return check_saved(json.loads(read_text(path)), SweepResult, path)
    except ValueError:
        raise SetupError(f"{path} is not JSON. Give the {RESULT_FILE} of an earlier run.") from None


def check_comparable(baseline: SweepResult, method: Method, loads: list[float]) -> None:
    for name, earlier in asdict(baseline.method).items():
        if earlier != (now := getattr(method, name)):
            raise SetupError(
                f"The baseline's {name} was {earlier}, and now it is {now}. "
                "Sweep with the same flags and targets, or leave out --baseline."
            )
    if not all(any(curve.at(load) for load in loads) for curve in baseline.curves):
        raise SetupError("The baseline has none of these loads. Sweep the loads that it did.")


def counterpart(baseline: SweepResult, curve: Curve) -> Curve:
    """The earlier curve of the same server, or else the first."""
    return next((c for c in baseline.curves if c.url == curve.url), baseline.curves[0])


def compare(earlier: Curve, later: Curve) -> Change:
    """Compares two curves. Only lost throughput or goodput counts as a regression.

    A lower knee does not, since faster light loads also lower it.
    """
    pairs = [(old, new) for old in earlier.points if (new := later.at(old.load))]
    at_knee = next((pair for pair in pairs if pair[0].load == earlier.verdict.knee), pairs[-1])
    measures = {
        f"Throughput at {at_knee[0].load:g}": [point.output_tokens_per_s for point in at_knee],
        "The best goodput": [_best_goodput(points) for points in zip(*pairs, strict=True)],
    }
    sentences = [_knee_sentence(earlier.verdict.knee, later.verdict.knee)]
    is_regression = False
    for name, (was, now) in measures.items():
        has_fallen = now < (1 - TOLERANCE) * was
        is_regression |= has_fallen
        ending = ": a regression." if has_fallen else "."
        sentences.append(f"{name} went from {number(was)} to {number(now)} a second{ending}")
    return Change(sentences, is_regression)


def _best_goodput(points: tuple[Point, ...]) -> float:
    return max(point.goodput_per_s for point in points)


def _knee_sentence(earlier: float | None, later: float | None) -> str:
    if earlier == later:
        return "The knee has not moved."
    was, now = ("beyond the sweep" if knee is None else f"{knee:g}" for knee in (earlier, later))
    return f"The knee moved from {was} to {now}."
