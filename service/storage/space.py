"""Room on a disk. New work is refused while some is left, so that work under way can end."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from service.problems import disk_full

# SQLite's log holds up to a batch of results (8 MiB) on top of 1,000 pages (4 MiB), and all of
# that must be copied into the database before the log's room is used again.
RESERVE_BYTES = 32 << 20
BLOCK_BYTES = 1 << 20


def _reserve_and_free(folder: Path) -> tuple[int, int]:
    usage = shutil.disk_usage(folder)
    return min(RESERVE_BYTES, usage.total // 8), usage.free


def require_room(folder: Path, needed: int = 0) -> None:
    reserve, free = _reserve_and_free(folder)
    if free < needed + reserve // 2:
        raise disk_full()


class Reserve:
    """A file that keeps room for SQLite, which must write to its log even to delete.

    Leaving room free would not do, as any other program can fill it.
    """

    def __init__(self, folder: Path) -> None:
        self._file = folder / ".fewbits-reserve"

    def fill(self, spare: int = 0) -> None:
        """Raises unless it is whole, with `spare` bytes free besides."""
        folder = self._file.parent
        lacking = max(0, _reserve_and_free(folder)[0] - self._size())
        require_room(folder, lacking + spare)
        if lacking:
            with self._file.open("ab") as file:
                block = os.urandom(min(lacking, BLOCK_BYTES))  # some file systems store no zeros
                for start in range(0, lacking, BLOCK_BYTES):
                    file.write(block[: lacking - start])

    def draw(self, *, always: bool = False) -> None:
        """Give up a quarter if less than that is free. A quota shows only when a write fails."""
        with contextlib.suppress(OSError):
            reserve, free = _reserve_and_free(self._file.parent)
            if always or free < reserve // 4:
                wanted = reserve // 4 - (0 if always else free)
                os.truncate(self._file, max(0, self._size() - wanted))

    def _size(self) -> int:
        return self._file.stat().st_size if self._file.exists() else 0
