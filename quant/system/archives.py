"""Tells zip and tar archives by their content, unpacks them within limits, and lists folders."""

from __future__ import annotations

import errno
import lzma
import os
import re
import shutil
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal

from quant.api.errors import FewbitsError, InputError

MAX_ENTRIES = 500_000
MAX_DEPTH = 32
MAX_DIRECTORY_BYTES = 512 * MAX_ENTRIES  # a zip's list of entries, which zipfile reads whole
# Counting a compressed tar's entries costs a second pass, so it is done once there are this many.
MANY_ENTRIES = 2_000
MAX_UNPACKED_BYTES = 256 << 30
# Any archive may unpack to ALWAYS_ALLOWED_BYTES; past that, to MAX_RATIO times its own size.
ALWAYS_ALLOWED_BYTES = 4 << 30
MAX_RATIO = 200
CHUNK_BYTES = 1 << 20

_COMPRESSED = re.compile(rb"\x1f\x8b\x08|BZh[1-9]1AY&SY|\xfd7zXZ\x00")
_STRAY_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", ".git", ".ipynb_checkpoints", ".thumbnails"}
_TAR_PREFACES = (b"x", b"g", b"L", b"K")  # pax and GNU headers that describe the next entry
_STRAY_FILES = {"thumbs.db", "desktop.ini"}
# RuntimeError covers an unknown compression method and headers nested without end.
_DAMAGE = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, struct.error),
    *(OSError, EOFError, ValueError, RuntimeError, OverflowError, IndexError),
)


def kind(path: Path) -> Literal["zip", "tar"] | None:
    """What archive a path is, if any. A tar may be compressed with gzip, bzip2 or xz."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        head = file.read(262)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    return "tar" if head[257:] == b"ustar" or _COMPRESSED.match(head) else None


def is_stray(name: str) -> bool:
    """Whether a relative path is one that a desktop or a tool leaves behind."""
    *folders, file = name.split("/")
    hidden = file.startswith(".") or file.lower() in _STRAY_FILES
    return hidden or not _STRAY_FOLDERS.isdisjoint(folders)


def unpack(path: Path, folder: Path) -> None:
    """Write an archive's files, less the stray ones, into a new or empty folder."""
    folder.mkdir(parents=True, exist_ok=True)
    with explaining_damage():
        for name, open_member in _zip_files(path) if kind(path) == "zip" else _tar_files(path):
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            with open_member() as source, target.open("wb") as file:
                shutil.copyfileobj(source, file, CHUNK_BYTES)


def zip_members(path: Path) -> dict[str, zipfile.ZipInfo]:
    """A zip's files by relative path, less the stray ones, once it is seen to be within limits."""
    with explaining_damage():
        _check_zip_directory(path)
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    check_limits(len(entries), sum(entry.file_size for entry in entries), path.stat().st_size)
    members = {}
    for entry in entries:
        if entry.filename.endswith(("/", "\\")) or is_stray(name := _inside(entry.filename)):
            continue
        if stat.S_ISLNK(entry.external_attr >> 16):
            raise _not_a_file(name)
        if entry.flag_bits & 1:
            raise InputError("bad_archive", "The archive has a password. Pack it without one.")
        members[name] = entry
    return members


def _check_zip_directory(path: Path) -> None:
    """Count the entries without listing them: zipfile takes half a kilobyte of memory for each."""
    with path.open("rb") as file:
        if not (end := zipfile._EndRecData(file)):  # type: ignore[attr-defined]
            return
        stated, size, end_offset = end[4], end[5], end[-1]
        check_limits(stated, 0, 0)
        if size > MAX_DIRECTORY_BYTES:
            raise InputError("too_large", "The archive's list of files is too long. Give fewer.")
        # zipfile ignores the stated count, which some tools also let wrap around.
        file.seek(max(0, end_offset - size))
        chunks = iter(partial(file.read, CHUNK_BYTES), b"")
        check_limits(sum(chunk.count(b"PK\x01\x02") for chunk in chunks), 0, 0)


def tar_names(path: Path, max_bytes: int | None = None) -> Iterator[str]:
    """A tar's files by relative path, less the stray ones, that start in its first `max_bytes`."""
    with explaining_damage():
        yield from (name for name, _ in _tar_files(path, max_bytes))


def files_below(folder: Path) -> list[str]:
    """A folder's files by relative path, less the stray ones.

    Links are followed, as datasets are often made of them, but to no folder twice.
    """
    files: list[str] = []
    seen: set[Path] = set()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_unreadable):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        for path in (Path(parent, name) for name in names):
            relative = path.relative_to(folder).as_posix()
            if not is_stray(relative) and path.is_file():
                files.append(relative)
        check_limits(len(files) + len(seen), 0, 0)
    return sorted(files)


def _unreadable(error: OSError) -> None:
    raise InputError("bad_data", f"The folder {error.filename!r} cannot be read: {error.strerror}.")


def check_limits(entries: int, unpacked_bytes: int, packed_bytes: int) -> None:
    if entries > MAX_ENTRIES:
        raise InputError(
            "too_large", f"There are more than {MAX_ENTRIES:,} files, the limit. Give fewer."
        )
    limit = min(MAX_UNPACKED_BYTES, max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * packed_bytes))
    if unpacked_bytes > limit:
        raise InputError(
            "too_large",
            f"The archive unpacks to {unpacked_bytes:,} bytes or more; the limit for one of its "
            f"size is {limit:,}. Pack less, or without compression.",
        )


@contextmanager
def explaining_damage() -> Iterator[None]:
    """Turn what reading a damaged archive raises into an error that is fit for a user."""
    try:
        yield
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise FewbitsError(
                "no_space", "The disk filled up while unpacking. Free some, or set TMPDIR."
            ) from None
        # The standard library's text for these would show the scratch folder's path.
        cause = (error.strerror if isinstance(error, OSError) else None) or str(error)
        raise InputError(
            "bad_archive",
            f"The archive is truncated or damaged, or is no zip or tar ({cause[:200]}). "
            "Pack or copy it again.",
        ) from None


def _inside(name: str) -> str:
    """A member's path below the folder. A root or a drive is dropped, as tar and unzip do."""
    parts = re.split(r"[/\\]", re.sub(r"^[A-Za-z]:(?=[/\\])", "", name))
    parts = [part for part in parts if part not in ("", ".")]
    if ".." in parts or not parts or len(parts) - 1 > MAX_DEPTH:
        raise InputError(
            "bad_archive",
            f"The archive's path {name[:200]!r} leads outside it or is over {MAX_DEPTH} folders "
            "deep. Pack the files from inside their folder.",
        )
    return "/".join(parts)


def _not_a_file(name: str) -> InputError:
    return InputError(
        "bad_archive",
        f"{name!r} in the archive is a link or a device. Pack the files themselves: "
        "`zip -r`, or `tar --dereference --hard-dereference`.",
    )


def _zip_files(path: Path) -> Iterator[tuple[str, Callable[[], IO[bytes]]]]:
    members = zip_members(path)
    with zipfile.ZipFile(path) as archive:
        for name, member in members.items():
            yield name, partial(archive.open, member)


class _TarHeader(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """tarfile's hook for subclasses. It reads a long name or a pax header whole."""
        if self.size < 0 or (not self.isreg() and self.size > CHUNK_BYTES):
            raise ValueError(f"a header claims {self.size} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def _check_tar_entries(path: Path) -> None:
    """Hop from header to header, many times faster than tarfile. It reports any damage later."""
    packed_bytes, entries = path.stat().st_size, 0
    with tarfile.open(path, tarinfo=_TarHeader) as archive, suppress(ValueError):
        stream = archive.fileobj
        assert stream
        stream.seek(offset := 0)
        while header := stream.read(tarfile.BLOCKSIZE).rstrip(b"\0"):
            entries += header[156:157] not in _TAR_PREFACES
            size = abs(int(header[124:136].strip(b"\0 "), 8))
            offset += tarfile.BLOCKSIZE + size + -size % tarfile.BLOCKSIZE
            check_limits(entries, offset, packed_bytes)
            stream.seek(offset)


def _tar_files(path: Path, max_bytes: int | None = None) -> Iterator[tuple[str, Callable[[], Any]]]:
    packed_bytes, file_bytes = path.stat().st_size, 0
    with tarfile.open(path, tarinfo=_TarHeader) as archive:
        for count, member in enumerate(archive, 1):
            if count == MANY_ENTRIES:
                _check_tar_entries(path)
            file_bytes += max(member.size, 0)
            check_limits(count, max(file_bytes, member.offset_data), packed_bytes)
            if not member.isdir() and not is_stray(name := _inside(member.name)):
                if not member.isreg():
                    raise _not_a_file(name)
                yield name, partial(archive.extractfile, member)
            if max_bytes is not None and member.offset_data + member.size > max_bytes:
                return
        # tarfile takes a cut or damaged header for the end, which would lose files in silence.
        assert archive.fileobj
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise ValueError("it lacks its end mark")
        archive.fileobj.read(CHUNK_BYTES)  # a compressed stream's checksum is at its end
