"""The state of each phase, the file that holds them, and the exit status that they come to."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

State = Literal["passed", "failed", "skipped", "timed out", "cut short", "not reached"]
ALL_PASSED, SOME_FAILED, SOME_SKIPPED = 0, 1, 3  # 2 is for a mistake on the command line.


@dataclass(slots=True)
class PhaseResult:
    phase: str
    state: State = "not reached"
    reason: str = ""  # Why it has not passed.
    seconds: float = 0.0
    figures: list[dict[str, Any]] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.phase:<10} {self.state:<11} {self.seconds:4.0f} s  {self.reason}".rstrip()


def exit_status(results: list[PhaseResult]) -> int:
    states = {result.state for result in results}
    if states - {"passed", "skipped"}:
        return SOME_FAILED
    return SOME_SKIPPED if "skipped" in states else ALL_PASSED


def summary(results: list[PhaseResult]) -> str:
    counts = Counter(result.state for result in results)
    return ", ".join(f"{count} {state}" for state, count in counts.items())


def write_results(file: Path, setting: dict[str, Any], results: list[PhaseResult]) -> None:
    report = setting | {"summary": summary(results), "phases": list(map(asdict, results))}
    write_whole(file, report)


def write_whole(file: Path, value: Any) -> None:
    """Writes JSON by way of a rename, so that a kill at any moment leaves a readable file."""
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps(value, indent=1, default=str), encoding="utf-8")
    draft.replace(file)
