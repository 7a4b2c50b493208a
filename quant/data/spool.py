"""Writes data that a program holds as a .npz file, for the engine's process or an upload."""

from __future__ import annotations

import os
import tempfile
import zipfile
from collections.abc import Iterable, Mapping, Sized
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from quant.api.errors import InputError
from quant.data.formats import ITERATED_MARK
from quant.ir.grid import Array
from quant.system.archives import CHUNK_BYTES

MAX_SAMPLES = 1_000_000
MAX_BYTES = 64 << 30
_ACCEPTED = "Give an array, a dict of arrays, or an iterable of samples."


def spool(data: Any, folder: Path) -> Path:
    """Write `data` to a new file in `folder`. The same data gives the same bytes.

    `data` is an array, a dict of arrays (or of such dicts, by signature), an iterable of samples,
    or a function that returns one. A sample is an array, a list or tuple of arrays in the order
    of the inputs, a dict of them, or a pair of a signature's name and any of those. It may be a
    batch, and labels may follow the inputs: only the model can tell, so that is left to reading.
    """
    descriptor, name = tempfile.mkstemp(".npz", "data-", folder)
    try:
        with os.fdopen(descriptor, "wb") as file, zipfile.ZipFile(file, "w") as archive:
            data = data() if callable(data) else data
            if isinstance(data, Mapping) or hasattr(data, "__array__") or _is_columns(data):
                for key, array in _arrays(data).items():
                    with _member(archive, key) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
            elif isinstance(data, Iterable) and not isinstance(data, str | bytes):
                _write_samples(data, archive, folder)
            elif (
                isinstance(data, Sized)
                and hasattr(data, "__getitem__")
                and not isinstance(data, str | bytes)
            ):
                _write_samples(map(data.__getitem__, range(len(data))), archive, folder)
            else:
                raise InputError("bad_data", f"The data is a {type(data).__name__}. {_ACCEPTED}")
    except BaseException:
        Path(name).unlink()
        raise
    return Path(name)


def _is_columns(data: Any) -> bool:
    """Whether it is a tuple such as (x, y), whose arrays cannot be samples of one input."""
    if not isinstance(data, tuple) or not all(getattr(item, "shape", ()) for item in data):
        return False
    ranks = {sum(side != 1 for side in item.shape) for item in data}
    return len(ranks) > 1 and len({item.shape[0] for item in data}) == 1 and len(data[0]) > 1


def _is_arrays(value: Any) -> bool:
    """Whether it is a list or a tuple with arrays, and not just the numbers of one."""
    return isinstance(value, list | tuple) and any(
        isinstance(item, Mapping)
        or (hasattr(item, "__array__") and not isinstance(item, np.generic))
        for item in value
    )


def _member(archive: zipfile.ZipFile, key: str, comment: bytes = b"") -> IO[bytes]:
    info = zipfile.ZipInfo(f"{key}.npy")
    info.comment = comment
    return archive.open(info, "w", force_zip64=True)


def _arrays(value: Any, prefix: str = "") -> dict[str, Array]:
    """`#0`, `#1`, ... are the keys of inputs by position."""
    if isinstance(value, Mapping):
        arrays: dict[str, Array] = {}
        for key, item in value.items():
            if isinstance(item, Mapping):
                arrays |= _arrays(item, f"{prefix}{key}/")
            else:
                arrays[f"{prefix}{key}"] = _array(item, f"{prefix}{key}")
        return arrays
    if isinstance(value, list | tuple) and value:
        if len(value) == 2 and isinstance(value[0], str):
            return _arrays(value[1], f"{prefix}{value[0]}/")
        if len(value) == 2 and _is_arrays(value[0]):  # several inputs, and their labels
            value = [*value[0], value[1]]
        if _is_arrays(value):
            return _arrays({f"#{place}": item for place, item in enumerate(value)}, prefix)
    return {f"{prefix}data": _array(value, "data")}


def _array(value: Any, key: str) -> Array:
    try:
        if hasattr(value, "detach"):  # PyTorch's may have a gradient, a device, or bfloat16
            value = value.detach().cpu()
            value = value.float() if value.is_floating_point() and value.itemsize < 4 else value
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError("bad_data", f"{key!r} is not an array ({error}). {_ACCEPTED}") from None
    if array.dtype.hasobject and all(isinstance(item, bytes | str) for item in array.flat):
        return np.zeros(array.shape, "S1")  # TensorFlow's strings, which no input takes
    if array.dtype.hasobject:
        raise InputError("bad_data", f"{key!r} holds objects, not numbers. {_ACCEPTED}")
    return array


class _Stack:
    """One key's samples, gathered in a file. A change of shape or type starts a new array."""

    def __init__(self, key: str, path: Path) -> None:
        self.key, self.path = key, path
        self.pieces: list[list[Any]] = []  # shape, type and count

    def add(self, array: Array) -> None:
        if not self.pieces or self.pieces[-1][:2] != [array.shape, array.dtype]:
            self.pieces.append([array.shape, array.dtype, 0])
        self.pieces[-1][2] += 1
        with self.path.open("ab") as file:
            file.write(array.tobytes())

    def write(self, archive: zipfile.ZipFile) -> None:
        with self.path.open("rb") as file:
            for number, (shape, dtype, samples) in enumerate(self.pieces):
                key = self.key if len(self.pieces) == 1 else f"{self.key}/{number}"
                header = {"descr": dtype.str, "fortran_order": False, "shape": (samples, *shape)}
                size = samples * dtype.itemsize * prod(shape)
                with _member(archive, key, ITERATED_MARK) as member:
                    np.lib.format.write_array_header_1_0(member, header)
                    for start in range(0, size, CHUNK_BYTES):
                        member.write(file.read(min(CHUNK_BYTES, size - start)))
        self.path.unlink()


def _write_samples(samples: Iterable[Any], archive: zipfile.ZipFile, folder: Path) -> None:
    stacks: dict[str, _Stack] = {}
    total = 0
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for number, sample in enumerate(samples, 1):
            for key, array in _arrays(sample).items():
                if key not in stacks:
                    stacks[key] = _Stack(key, Path(scratch, str(len(stacks))))
                stacks[key].add(array)
                total += array.nbytes
            if number > MAX_SAMPLES or total > MAX_BYTES:
                raise InputError(
                    "too_large",
                    f"The data goes on past {MAX_SAMPLES:,} samples or {MAX_BYTES:,} bytes, the "
                    "limits. A few hundred samples are enough: cut it with itertools.islice.",
                )
        if not stacks:
            raise InputError("bad_data", "The data gave no samples. Was it already iterated over?")
        for stack in stacks.values():
            stack.write(archive)
