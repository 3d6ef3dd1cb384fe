"""Triton's cache of compiled kernels, with a checksum beside each file.

Triton loads whatever it finds. Here a damaged file counts as missing, and is compiled again.
"""

from pathlib import Path

import xxhash
from triton.runtime.cache import FileCacheManager

SUFFIX = ".xxh3"


class CheckedCacheManager(FileCacheManager):  # type: ignore[misc]
    def put(self, data: object, filename: str, binary: bool = True) -> str:
        path: str = super().put(data, filename, binary)
        super().put(_checksum(path), filename + SUFFIX)
        return path

    def has_file(self, filename: str) -> bool:
        return _is_whole(self._make_path(filename))

    def get_group(self, filename: str) -> dict[str, str] | None:
        """The paths of one kernel's files, or None unless all of them are whole."""
        group: dict[str, str] | None = super().get_group(filename)
        return group if group and all(map(_is_whole, group.values())) else None


def _checksum(path: str) -> bytes:
    return xxhash.xxh3_64_digest(Path(path).read_bytes())


def _is_whole(path: str) -> bool:
    try:
        return Path(path + SUFFIX).read_bytes() == _checksum(path)
    except FileNotFoundError:
        return False
