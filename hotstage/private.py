"""Keeps what a cluster writes, which includes prompts and tenants' names, from other users."""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

FOLDER_MODE = 0o700
FILE_MODE = 0o600
OTHERS = stat.S_IRWXG | stat.S_IRWXO


def open_private(path: str | Path, flags: int) -> int:
    """An `opener` for `open`, which creates a file that only this user can read."""
    return os.open(path, flags, FILE_MODE)


def close_to_others(paths: Iterable[Path]) -> None:
    """Skips a path that has gone, is another user's, or is on a volume that has no modes."""
    for path in paths:
        with contextlib.suppress(OSError):
            mode = stat.S_IMODE(path.stat().st_mode)
            if mode & OTHERS:
                path.chmod(mode & ~OTHERS)
