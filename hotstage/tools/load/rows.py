"""The rows of a JSONL file, or of a table however a spreadsheet saved it."""

import csv
import io
import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from hotstage.errors import SetupError

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 50


class FileRow(NamedTuple):
    line: int
    cells: dict[str, Any]  # By `plain_name`.


class RowError(ValueError):
    def __init__(self, row: FileRow, message: str) -> None:
        super().__init__(f"line {row.line}: {message}")


def plain_name(name: str) -> str:
    """`Context Tokens`, `context_tokens` and `ContextTokens` are one name."""
    return re.sub(r"[\W_]+", "", name).lower()


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise SetupError(
            f"{path} is not text in UTF-8. Save it as UTF-8; in a spreadsheet, as CSV UTF-8."
        ) from None


def is_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "["))


def json_rows(text: str, path: Path) -> list[FileRow]:
    rows = []
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            cells = {plain_name(name): value for name, value in json.loads(line).items()}
        except (AttributeError, RecursionError, ValueError):
            raise SetupError(
                f"{path}, line {number}: not a whole JSON object. Each line must hold one."
            ) from None
        rows.append(FileRow(number, cells))
    return rows


def table_rows(
    text: str, path: Path, is_header: Callable[[Collection[str]], bool]
) -> list[FileRow]:
    """The rows under the header, less the empty ones. There are none if there is no header."""
    for separator in SEPARATORS:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            for cells in reader:
                names = [plain_name(cell) for cell in cells]
                if is_header(names):
                    return _rows_under(names, reader, path)
                if reader.line_num > MAX_TITLE_LINES:
                    break
        except csv.Error as error:
            raise SetupError(
                f"{path}, line {reader.line_num}: {error}. Check its quotes."
            ) from None
    return []


def _rows_under(names: list[str], reader: Any, path: Path) -> list[FileRow]:
    rows = []
    for cells in reader:
        is_empty = not any(cell.strip() for cell in cells)
        if is_empty or [plain_name(cell) for cell in cells] == names:  # As in joined files.
            continue
        if any(cell.strip() for cell in cells[len(names) :]):
            raise SetupError(
                f"{path}, line {reader.line_num}: it has more cells than the header. "
                "Put quotes around a value that holds the separator."
            )
        rows.append(FileRow(reader.line_num, dict(zip(names, map(str.strip, cells), strict=False))))
    return rows
