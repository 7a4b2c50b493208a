"""Temporary files that last as long as the data that needs them."""

from __future__ import annotations

import shutil
import tempfile
import threading
import weakref
import zipfile
from collections.abc import Iterable
from functools import cached_property, lru_cache
from pathlib import Path


class Scratch:
    """A folder in tempfile's directory, made on first use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # A folder may have more zips than a process has descriptors, and a zip too many members
        # to list anew for each. So the last one stays open.
        self.open_zip = lru_cache(1)(zipfile.ZipFile)

    @cached_property
    def folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="fewbits-data-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    def append(self, chunks: Iterable[bytes]) -> tuple[Path, int]:
        """Store bytes, and return the file and the offset at which they start."""
        with self._lock, (path := self.folder / "values").open("ab") as file:
            offset = file.tell()
            file.writelines(chunks)
        return path, offset
