"""Whole-or-nothing writes to a user's paths."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A path to write, which takes the place and the permissions of `path` if the block succeeds.

    It lies in a private folder, so nobody can read it who could not read the file it replaces.
    """
    target = Path(path).resolve()
    with tempfile.TemporaryDirectory(
        prefix=".fewbits-", dir=target.parent, ignore_cleanup_errors=True
    ) as folder:
        staged = Path(folder, target.name)
        yield staged
        if target.exists():
            shutil.copymode(target, staged)
        staged.replace(target)
