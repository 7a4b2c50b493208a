"""Maps large files, and hands their memory back once it has been read."""

from __future__ import annotations

import mmap
import weakref
from pathlib import Path

_MAX_VALUES_HELD = 4 << 20

_values_held = 0
_mapped_files: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _mapped_files.add(mapped)
    return mapped


def release_pages(values_read: int) -> None:
    """Once many weights have been read, hand back their memory. They page in again when needed."""
    global _values_held
    _values_held += values_read
    if _values_held >= _MAX_VALUES_HELD:
        _values_held = 0
        for mapped in list(_mapped_files):
            mapped.madvise(mmap.MADV_DONTNEED)
