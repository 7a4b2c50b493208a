"""Local folders that several processes share. A lock, which dies with its owner, marks use.

The data folder may hold the operator's own files, so a folder is removed only if it bears MARK.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from quant.system.cache import sha256_of

MARK = ".made-by-fewbits"


@contextlib.contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        if not os.path.samestat(os.fstat(descriptor), folder.stat()):
            raise FileNotFoundError(folder)  # removed and made again while we waited
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def held(folder: Path) -> Iterator[Path]:
    """Make the folder if need be, and keep `remove_if_unused` away from it."""
    with contextlib.ExitStack() as stack:
        while True:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                stack.enter_context(_locked(folder, fcntl.LOCK_SH))
                break
        (folder / MARK).touch()
        yield folder


def marked(root: Path) -> list[Path]:
    """The folders in `root` that `held` has made."""
    return [mark.parent for mark in root.glob(f"*/{MARK}") if not mark.parent.is_symlink()]


def remove_if_unused(folder: Path) -> bool:
    """Remove one of the folders that `marked` gives."""
    try:
        with _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            _remove(folder)
    except (BlockingIOError, FileNotFoundError):
        return False
    return True


def _remove(folder: Path) -> None:
    """The mark goes last, so that a removal that is cut short is taken up again."""
    with contextlib.suppress(OSError):
        for path in sorted(folder.iterdir(), key=lambda path: path.name == MARK):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        folder.rmdir()


def flush(path: Path) -> None:
    """Make a file's bytes, or a folder's names, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def has_digest(file: Path, sha256: str) -> bool:
    return file.is_file() and sha256_of(file) == sha256


class Scratch:
    """Folders for an upload or a job in progress."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        self.clear_abandoned()
        with held(self.root / secrets.token_hex(8)) as folder:
            try:
                yield folder
            finally:
                _remove(folder)

    def clear_abandoned(self) -> None:
        """Remove what killed processes left."""
        for folder in marked(self.root):
            remove_if_unused(folder)
