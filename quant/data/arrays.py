"""Arrays in .npy and .npz files, read a row at a time.

Rows are read into new arrays, since the touched pages of a mapped file count as memory.
"""

from __future__ import annotations

import io
import struct
import tokenize
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from math import isqrt, prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from quant.api.errors import InputError
from quant.data.formats import ITERATED_MARK, NPY_MARK
from quant.data.scratch import Scratch
from quant.ir.graph import Shape
from quant.ir.grid import Array
from quant.system import archives

MAX_HEADER_BYTES = 10_000
MAX_RANK = 17
BLOCK_BYTES = 8 << 20


@dataclass(eq=False, slots=True)
class StoredArray:
    """An array whose values start at `offset` of a file, or of a zip's member."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    path: Path
    offset: int
    column_major: bool = False
    member: zipfile.ZipInfo | None = None
    is_iterated: bool = False  # so its axis 1 may be a batch's

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biufc"

    def prepare(self, scratch: Scratch) -> None:
        """Inflate and reorder the values, once, so that `read` finds them in a plain file."""
        if self.member:
            self._leave_zip(self.member, scratch)
            self.member = None
        if self.column_major:
            self.path, self.offset = _transposed(self, scratch), 0
            self.column_major = False

    def read(self, row: int, shape: Shape) -> Array:
        """The values as consecutive rows of `shape`: one of them."""
        values = np.empty(shape, self.dtype)
        self.read_into(values, row * values.size)
        return values

    def read_into(self, values: Array, start: int) -> None:
        with self.path.open("rb") as file:
            file.seek(self.offset + start * self.dtype.itemsize)
            if file.readinto(values.reshape(-1).view(np.uint8).data) != values.nbytes:
                raise _damaged(self.name, "it got shorter while it was read")

    def _leave_zip(self, info: zipfile.ZipInfo, scratch: Scratch) -> None:
        with archives.explaining_damage():
            archive = scratch.open_zip(self.path)
            if info.compress_type != zipfile.ZIP_STORED:
                self.path, start = scratch.append(_chunks(archive, info))
            else:
                for _ in _chunks(archive, info):  # only to have the checksum tested
                    pass
                with self.path.open("rb") as file:
                    file.seek(info.header_offset + 26)  # the lengths of its name and extra field
                    start = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        self.offset += start


def open_npy(name: str, path: Path) -> StoredArray:
    with path.open("rb") as file:
        return _described(name, path, file, path.stat().st_size)


def open_npz(
    path: Path, members: dict[str, zipfile.ZipInfo], prefix: str = ""
) -> list[StoredArray]:
    arrays = []
    with archives.explaining_damage(), zipfile.ZipFile(path) as archive:
        for name, info in members.items():
            with archive.open(info) as file:
                array = _described(prefix + name[: -len(".npy")], path, file, info.file_size)
            array.member, array.is_iterated = info, info.comment == ITERATED_MARK
            arrays.append(array)
    return arrays


def _chunks(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Iterator[bytes]:
    with archive.open(info) as file:
        yield from iter(partial(file.read, archives.CHUNK_BYTES // 4), b"")
        if file.tell() != info.file_size:
            raise EOFError(f"{info.filename!r} ends early")


def _damaged(name: str, cause: str) -> InputError:
    return InputError(
        "bad_data", f"The array {name!r} is truncated or damaged: {cause}. Save or copy it again."
    )


def _described(name: str, path: Path, file: IO[bytes], size: int) -> StoredArray:
    lead = file.read(8)
    if len(lead) < 8 or not lead.startswith(NPY_MARK):
        raise _damaged(name, "it does not start as a .npy file does")
    length = file.read(2 if lead[6] == 1 else 4)
    header = length + file.read(min(int.from_bytes(length, "little"), MAX_HEADER_BYTES))
    try:
        shape, column_major, dtype = _parse_header(lead[6], header)
    except (ValueError, TypeError, SyntaxError, LookupError, RecursionError, tokenize.TokenError):
        raise _damaged(name, "its header cannot be read") from None
    shape = tuple(map(int, shape))
    if len(shape) > MAX_RANK or not all(0 <= side < 1 << 48 for side in shape):
        raise _damaged(name, f"its shape {list(shape)} is impossible")
    offset, needed = 8 + len(header), prod(shape) * dtype.itemsize
    if size - offset < needed and not dtype.hasobject:  # objects are a pickle, which is never read
        raise _damaged(name, f"{dtype}{list(shape)} takes {needed} bytes, and {size - offset} came")
    return StoredArray(name, dtype, shape, path, offset, column_major and len(shape) > 1)


@lru_cache(64)  # the files of a folder mostly share a header, and parsing one is slow
def _parse_header(version: int, header: bytes) -> tuple[Shape, bool, np.dtype[Any]]:
    if version == 1:
        return np.lib.format.read_array_header_1_0(io.BytesIO(header))
    return np.lib.format.read_array_header_2_0(io.BytesIO(header))


def _transposed(array: StoredArray, scratch: Scratch) -> Path:
    """Rewrite a Fortran-order array, as pandas and `.T` make them, in C order."""
    count, width, item = array.shape[0], prod(array.shape[1:]), array.dtype.itemsize
    path = scratch.folder / f"transposed{id(array)}"
    block = BLOCK_BYTES // item
    rows = max(1, min(count, max(isqrt(block), block // max(width, 1))))
    with path.open("w+b") as file:
        # Square tiles keep both reads and writes long, whichever axis is the large one.
        for top in range(0, count, rows):
            for left in range(0, width, block // rows):
                tile_shape = min(block // rows, width - left), min(rows, count - top)
                tile = np.empty(tile_shape, array.dtype)
                for index, run in enumerate([tile] if rows == count else tile):
                    array.read_into(run, (left + index) * count + top)
                for index, run in enumerate(tile.T):
                    file.seek(((top + index) * width + left) * item)
                    file.write(run.tobytes())
        for row in range(count if len(array.shape) > 2 else 0):  # each is still in Fortran order
            file.seek(row * width * item)
            values = np.frombuffer(file.read(width * item), array.dtype)
            file.seek(row * width * item)
            file.write(values.reshape(array.shape[1:], order="F").tobytes())
    return path
