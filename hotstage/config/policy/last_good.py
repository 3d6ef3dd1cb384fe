"""A copy of the last policy that was in force, for a restart while the file is broken.

A note beside the copy names the file that it came from. A cluster with another policy file must
never fall back on this one, whose keys are not its own.
"""

import logging
import os
import tempfile
from pathlib import Path

from hotstage.private import FOLDER_MODE

log = logging.getLogger(__name__)


def keep_last_good(content: bytes, source: Path, copy: Path) -> None:
    try:
        copy.parent.mkdir(FOLDER_MODE, parents=True, exist_ok=True)
        if _is_of_another_file(copy, source):
            copy.unlink(missing_ok=True)
        _replace(_note(copy), _name(source))
        _replace(copy, content)
    except OSError as error:
        log.warning("Cannot keep a copy of the policy at %s: %s.", copy, error.strerror)


def read_last_good(source: Path, copy: Path) -> bytes | None:
    try:
        return None if _is_of_another_file(copy, source) else copy.read_bytes()
    except OSError:
        return None


def _is_of_another_file(copy: Path, source: Path) -> bool:
    note = _note(copy)
    return note.exists() and note.read_bytes() != _name(source)


def _note(copy: Path) -> Path:
    return copy.with_name(f"{copy.name}.source")


def _name(source: Path) -> bytes:
    # Links are not followed, because Kubernetes points one at each new version of the file.
    return os.fsencode(os.path.abspath(source))


def _replace(path: Path, content: bytes) -> None:
    """Writes the file whole or not at all, and for this user only, since it may hold keys."""
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        draft.write(content)
    Path(draft.name).replace(path)
