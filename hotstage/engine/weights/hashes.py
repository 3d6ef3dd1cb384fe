"""Hashes of whole files of weights. Each is remembered on disk until its file changes."""

import contextlib
import functools
import hashlib
import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import xxhash

from hotstage.engine.backends.cpu.cache import digest_folder
from hotstage.errors import SetupError

READERS = 8
# File systems keep coarse times, so a file this young may change again and keep its stamp.
SETTLED_S = 2


class Stamp(NamedTuple):
    """What changes when a file is written or replaced. `cp -p` keeps mtime, but never ctime."""

    inode: int
    size_bytes: int
    mtime_ns: int
    ctime_ns: int


def stamp_of(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError as error:
        raise _unreadable(path, error) from None
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def digests_of(paths: Sequence[Path]) -> list[str]:
    with ThreadPoolExecutor(READERS) as readers:
        return list(readers.map(_digest_of, paths))


def _digest_of(path: Path) -> str:
    stamp = stamp_of(path)
    is_settled = time.time() - stamp.ctime_ns / 1e9 >= SETTLED_S
    return _remembered(path.resolve(), stamp) if is_settled else _hash(path)


@functools.lru_cache(maxsize=1024)
def _remembered(path: Path, stamp: Stamp) -> str:
    note = digest_folder() / xxhash.xxh3_128_hexdigest(os.fsencode(path))
    with contextlib.suppress(OSError, ValueError):
        noted_stamp, digest = note.read_text().splitlines()
        if noted_stamp == repr(stamp) and re.fullmatch("[0-9a-f]{32}", digest):
            return digest
    digest = _hash(path)
    with contextlib.suppress(OSError):  # Without the note, the next start reads the file again.
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(f"{stamp!r}\n{digest}\n")
    return digest


def _hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError) -> SetupError:
    return SetupError(f"Cannot read {path} ({error.strerror}). Put it back, or download it again.")
