"""A folder per upload, for its local copy and for what the engine keeps between jobs.

An upload belongs to one project, so nothing in here is shared between projects.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import select

from service.logs import log
from service.stack import Stack
from service.storage.folders import held, marked, remove_if_unused
from service.storage.tables import UploadRow


class Cache:
    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._root = stack.settings.data_dir / "cache"

    @contextlib.contextmanager
    def entry(self, upload_id: str) -> Iterator[Path]:
        with held(self._root / upload_id) as folder:
            os.utime(folder)
            yield folder

    def adopt(self) -> None:
        """Mark the entries that bear an upload's id but no mark, as version 0.1.0 left them."""
        unmarked = set(self._root.glob("*/")) - set(marked(self._root))
        with self._stack.database.read() as session:
            for folder in unmarked:
                if session.get(UploadRow, folder.name) is not None:
                    with held(folder):
                        pass

    def trim(self) -> None:
        """Drop the entries of deleted uploads, then the least recently used, until it fits.

        On a full disk, all that are not in use go.
        """
        entries = []
        for folder in marked(self._root):
            with contextlib.suppress(FileNotFoundError):
                entries.append((folder.stat().st_mtime, folder))
        room = int(self._stack.settings.cache_bytes)
        if not self._stack.has_room():
            log.warning("disk.full", effect="the cache is emptied, and queued work waits")
            room = -1
        newest_first = [folder for _, folder in sorted(entries, reverse=True)]
        # The query is bounded too: entries past the newest thousand count as gone.
        names = [folder.name for folder in newest_first[:1000]]
        with self._stack.database.read() as session:
            stored = set(session.scalars(select(UploadRow.id).where(UploadRow.id.in_(names))))
        for folder in newest_first:
            size = _size(folder)
            if (folder.name in stored and size <= room) or not remove_if_unused(folder):
                room -= size


def _size(folder: Path) -> int:
    size = 0
    with contextlib.suppress(FileNotFoundError):  # a job is changing it
        for file in folder.rglob("*"):
            size += file.lstat().st_size
    return size
