"""Numba's cache of compiled functions, with a checksum on each file.

Numba unpickles whatever it finds, and runs the machine code in it. Here a damaged file counts as
a missing one, so the function is compiled again. pickle ignores the checksum at a file's end.
"""

import contextlib
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile

from hotstage.engine.backends.cpu.checksums import checksum, map_if_whole


class CheckedCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)


class _CheckedFiles(IndexDataCacheFile):  # type: ignore[misc]
    def _load_index(self) -> Any:
        is_whole = map_if_whole(Path(self._index_path)) is not None
        return super()._load_index() if is_whole else {}

    def _load_data(self, name: str) -> Any:
        is_whole = map_if_whole(Path(self._data_path(name))) is not None
        return super()._load_data(name) if is_whole else None

    @contextlib.contextmanager
    def _open_for_write(self, filepath: str) -> Iterator[io.BytesIO]:
        contents = io.BytesIO()
        yield contents
        with super()._open_for_write(filepath) as file:
            file.write(contents.getvalue() + checksum(contents.getvalue()))
