"""Puts what a program holds in memory into files, for the engine's process or an upload."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from fewbits.files import PathLike, existing
from fewbits.namesakes import own_packages
from quant.api.errors import InputError
from quant.system.archives import check_limits, files_below


class KerasModel(Protocol):
    """A model of Keras 3 or tf-keras."""

    def export(self, filepath: str, /) -> object: ...


ModelLike: TypeAlias = PathLike | bytes | bytearray | memoryview | KerasModel
DataLike: TypeAlias = PathLike | Mapping[str, Any] | Iterable[Any] | Callable[[], Iterable[Any]]


class Stage:
    """A scratch folder that lasts as long as a `with` block."""

    def __enter__(self) -> Stage:
        self.folder = Path(tempfile.mkdtemp(prefix="fewbits-"))
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def model(self, model: ModelLike) -> Path:
        if isinstance(model, str | os.PathLike):
            return existing(model, "model")
        path = Path(tempfile.mkdtemp(dir=self.folder), "model")
        if isinstance(model, bytes | bytearray | memoryview):
            path.write_bytes(model)
        elif hasattr(model, "export"):
            _export(model, path)
        else:
            remedy = "Give a path, the bytes of a model file, or a Keras model."
            raise InputError("bad_model", f"The model is a {type(model).__name__}. {remedy}")
        return path

    def data(self, data: DataLike) -> Path:
        if isinstance(data, str | os.PathLike):
            return existing(data, "data")
        with own_packages():
            from quant.data.spool import spool  # NumPy, which a caller with paths does not need

        folder = Path(tempfile.mkdtemp(dir=self.folder))
        return spool(data, folder).rename(folder / "data.npz")

    def one_file(self, path: Path) -> Path:
        """A file as it is; a folder as a zip whose bytes follow from its names and contents."""
        if not path.is_dir():
            return path
        files = {unicode_name(name): path / name for name in files_below(path)}
        size = sum(file.stat().st_size for file in files.values())
        check_limits(len(files), size, size)
        packed = self.folder / f"{path.resolve().name}.zip"
        with zipfile.ZipFile(packed, "w") as archive:
            for name, file in files.items():
                member = zipfile.ZipInfo(name)  # dated 1980, whatever the file's own time
                member.file_size = file.stat().st_size
                with file.open("rb") as source, archive.open(member, "w") as target:
                    shutil.copyfileobj(source, target)
        return packed


def unicode_name(name: str) -> str:
    """A file's name as valid text. On POSIX it may be any bytes."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _export(model: KerasModel, path: Path) -> None:
    """A SavedModel carries custom layers as graphs; a .keras file would need their code."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            model.export(str(path))
    except (ValueError, TypeError, NotImplementedError) as error:
        remedy = "Call the model once on an input, so that it is built."
        raise InputError("bad_model", f"Keras cannot export the model: {error} {remedy}") from error
