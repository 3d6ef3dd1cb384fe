"""Writes a report's folder, and reads a saved result back."""

import contextlib
import csv
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import jinja2
from pydantic import TypeAdapter, ValidationError

from hotstage.config.policy.document import printable
from hotstage.errors import SetupError
from hotstage.tools.report.document import Section

Saved = TypeVar("Saved")

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def prepare_folder(folder: Path) -> None:
    """Checks that the folder can be written. Call it before the work, so no result is lost."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


def write_html(path: Path, title: str, sections: list[Section]) -> None:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("hotstage.tools.report", ""), autoescape=True
    )
    page = pages.get_template("page.html").render(title=title, sections=sections)
    with _writing(path):
        path.write_text(page, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: object) -> None:
    with _writing(path):
        path.write_bytes(TypeAdapter(type(value)).dump_json(value, indent=2) + b"\n")


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    with _writing(path), path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]) if rows else [])
        writer.writeheader()
        writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)


def check_saved(content: object, kind: type[Saved], path: Path) -> Saved:
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as invalid:
        errors = invalid.errors()
    # Another version explains every other fault, and a misspelt key explains a missing one.
    if any(error["loc"] == ("version",) and error["type"] != "missing" for error in errors):
        raise SetupError(f"{path} is in another version of the format. Update Hotstage.")
    error = min(errors, key=lambda error: error["type"] != "unexpected_keyword_argument")
    place = ".".join(map(str, error["loc"])) or "the file"
    problem = error["msg"].replace("Unexpected keyword argument", "Unknown key")
    raise SetupError(printable(f"{path}: {place}: {problem}. See docs/tuning.md for the format."))


def _cell(value: object) -> object:
    match value:
        case float():
            return f"{value:.6g}"
        case list():
            return " ".join(value)
        case dict():
            return " ".join(f"{name}:{count}" for name, count in value.items())
        case str() if value.startswith(FORMULA_STARTS):
            return f"'{value}"  # A spreadsheet would run it.
    return value


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None
