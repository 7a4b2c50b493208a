"""Puts what a program holds in memory into files, for the engine's process or an upload."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from fewbits.files import PathLike, existing
from fewbits.namesakes import own_packages
from quant.api.errors import InputError
from quant.data.roles import Role, blaming
from quant.importers.formats import identify
from quant.system.archives import check_limits, files_below, kind


class KerasModel(Protocol):
    """A model of Keras 3 or tf-keras."""

    def export(self, filepath: str, /) -> object: ...


class TorchModel(Protocol):
    """A torch.nn.Module or a torch.export.ExportedProgram."""

    def parameters(self) -> Iterable[Any]: ...


class Indexed(Protocol):
    """Samples by number, as in a torch.utils.data.Dataset."""

    def __getitem__(self, index: int, /) -> Any: ...


ModelLike: TypeAlias = PathLike | bytes | bytearray | memoryview | KerasModel | TorchModel
DataLike: TypeAlias = PathLike | Iterable[Any] | Indexed | Callable[[], Iterable[Any]]
Shapes: TypeAlias = Mapping[str, Sequence[int]]


class Stage:
    """A scratch folder that lasts as long as a `with` block."""

    def __enter__(self) -> Stage:
        self.folder = Path(tempfile.mkdtemp(prefix="fewbits-"))
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def job(
        self,
        model: ModelLike,
        data: DataLike | None,
        eval_data: DataLike | None,
        shapes: Shapes | None,
    ) -> tuple[Path, Path | None, Path | None]:
        """A model with its data. A PyTorch model learns the shapes of its inputs from them."""
        if not _is_pytorch(model):
            return self.model(model), *self._datasets(data, eval_data)
        paths = self._datasets(*map(_as_arguments, (data, eval_data)))
        given, example = (data, paths[0]) if paths[0] else (eval_data, paths[1])
        in_batches = not _is_instance(given, "torch.utils.data", "Dataset")
        with own_packages():
            from fewbits.pytorch.export import export

        return export(
            model, self._new_folder() / "model", example, in_batches, shapes or {}
        ), *paths

    def model(self, model: ModelLike) -> Path:
        if isinstance(model, str | os.PathLike):
            return existing(model, "model")
        path = self._new_folder() / "model"
        if isinstance(model, bytes | bytearray | memoryview):
            path.write_bytes(model)
        elif hasattr(model, "SerializeToString") and hasattr(model, "opset_import"):
            path.write_bytes(model.SerializeToString())
        elif _is_quantized_by_keras(model):  # its graph would hold Keras's own integer arithmetic
            model.save(path := path.with_suffix(".keras"))  # type: ignore[union-attr]
        elif hasattr(model, "export"):
            _export(model, path)
        else:
            remedy = "Give a path, the bytes of a model file, or a Keras, PyTorch or ONNX model."
            if isinstance(model, Mapping):
                remedy = "If it is a state_dict, load it into its module, and give that."
            raise InputError("bad_model", f"The model is a {type(model).__name__}. {remedy}")
        return path

    def data(self, data: DataLike, role: Role = "data") -> Path:
        if isinstance(data, str | os.PathLike):
            return existing(data, "data" if role == "data" else "evaluation data")
        with own_packages():
            from quant.data.spool import spool  # NumPy, which a caller with paths does not need

        folder = self._new_folder()
        with blaming(role):
            return spool(data, folder).rename(folder / f"{role}.npz")

    def _datasets(
        self, data: DataLike | None, eval_data: DataLike | None
    ) -> tuple[Path | None, Path | None]:
        return (
            None if data is None else self.data(data),
            None if eval_data is None else self.data(eval_data, "eval_data"),
        )

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def model_file(self, path: Path) -> Path:
        """One file with all of a model: the external data of a .onnx file goes along in a zip."""
        if path.is_dir() or kind(path) or identify(path) != "onnx":
            return self.one_file(path)
        with own_packages():
            from quant.importers.onnx.files import external_files
        beside = {file.relative_to(path.parent).as_posix(): file for file in external_files(path)}
        return self._zip(path.name, {f"{path.stem}.onnx": path} | beside) if beside else path

    def one_file(self, path: Path) -> Path:
        """A file as it is, and a folder as a zip."""
        if not path.is_dir():
            return path
        return self._zip(path.resolve().name, {name: path / name for name in files_below(path)})

    def _zip(self, name: str, files: dict[str, Path]) -> Path:
        """Its bytes follow from the names and the contents alone."""
        size = sum(file.stat().st_size for file in files.values())
        check_limits(len(files), size, size)
        packed = self._new_folder() / f"{name}.zip"
        with zipfile.ZipFile(packed, "w") as archive:
            for inner, file in files.items():
                member = zipfile.ZipInfo(unicode_name(inner))  # dated 1980
                member.file_size = file.stat().st_size
                with file.open("rb") as source, archive.open(member, "w") as target:
                    shutil.copyfileobj(source, target)
        return packed


def unicode_name(name: str) -> str:
    """A file's name as valid text. On POSIX it may be any bytes."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` with no import: nothing is an instance of a class that was never loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_pytorch(model: object) -> bool:
    kinds = [("torch.nn", "Module"), ("torch.export", "ExportedProgram")]
    return any(_is_instance(model, *kind) for kind in kinds)


def _as_arguments(data: DataLike | None) -> DataLike | None:
    """In PyTorch a tuple of tensors is a module's arguments, and not so many samples."""
    if isinstance(data, tuple) and all(hasattr(item, "shape") for item in data):
        return {f"#{place}": item for place, item in enumerate(data)}
    return data


def _is_quantized_by_keras(model: Any) -> bool:
    layers = model._flatten_layers() if _is_instance(model, "keras", "Model") else ()
    return any(getattr(layer, "quantization_mode", None) for layer in layers)


def _export(model: Any, path: Path) -> None:
    """A SavedModel carries custom layers as graphs; a .keras file would need their code."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            model.export(str(path))
    except (ValueError, TypeError, NotImplementedError) as error:
        remedy = "Call the model once on an input, so that it is built."
        raise InputError("bad_model", f"Keras cannot export the model: {error} {remedy}") from error
