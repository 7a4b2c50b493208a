"""Files kept between jobs. Each is named after all that decides its content, then its SHA-256."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import msgspec

from quant import __version__


def cache_file(cache_dir: Path, kind: str, inputs: list[Path], settings: object) -> Path:
    digests = [_digests(path) for path in inputs]
    key = msgspec.json.encode((digests, settings, __version__), order="sorted")
    return cache_dir / f"{kind}-{hashlib.sha256(key).hexdigest()}"


def _digests(path: Path) -> dict[str, str]:
    members = filter(Path.is_file, path.rglob("*") if path.is_dir() else [path])
    return {str(member.relative_to(path)): sha256_of(member) for member in members}


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stored(path: Path) -> Path | None:
    """The file that `storing(path)` wrote, unless it is absent or damaged."""
    with suppress(OSError):
        for file in path.parent.glob(f"{path.name}.*"):
            if file.suffix == f".{sha256_of(file)}":
                return file
    return None


@contextmanager
def storing(path: Path) -> Iterator[IO[bytes]]:
    """The file appears whole or not at all, because other jobs may be looking for it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        with draft.open("wb") as file:
            yield file
        draft.replace(f"{path}.{sha256_of(draft)}")
