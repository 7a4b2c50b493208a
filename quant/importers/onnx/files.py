"""Opens an ONNX model and its external data, which is mapped, and only from the model's folder."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from quant.api.errors import InputError
from quant.data.scratch import Scratch
from quant.importers.formats import find_model
from quant.ir.grid import Array
from quant.system import archives


class OnnxFile:
    """`model` holds no external data: `array` reads that."""

    def __init__(self, path: Path, owner: object = None) -> None:
        self.path = path
        self.owner = owner  # keeps a temporary folder from being removed
        try:
            self.model = onnx.load(path, "protobuf", load_external_data=False)
        except DecodeError:
            raise InputError(
                "bad_model", "The ONNX file is truncated or damaged. Export or copy it again."
            ) from None
        self.functions = {(f.domain, f.name, f.overload): f for f in self.model.functions}
        # All are checked now, because onnxruntime also opens those that no output needs.
        locations = {_place(t).location for t in _tensors(self.model) if uses_external_data(t)}
        self.external = {location: self._inside(location) for location in sorted(locations)}

    @property
    def stored_bytes(self) -> int:
        return sum(file.stat().st_size for file in (self.path, *self.external.values()))

    @cached_property
    def _mapped(self) -> dict[str, Array]:
        sized = {name: file for name, file in self.external.items() if file.stat().st_size}
        return {name: np.asarray(np.memmap(file, np.uint8, "r")) for name, file in sized.items()}

    def function(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self.functions.get((node.domain, node.op_type, node.overload))

    def array(self, tensor: onnx.TensorProto) -> Array:
        try:
            if not uses_external_data(tensor):
                return onnx.numpy_helper.to_array(tensor)
            place, dtype = _place(tensor), onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            size = place.length or prod(tensor.dims) * dtype.itemsize
            raw = self._mapped.get(place.location, np.zeros(0, np.uint8))[place.offset :][:size]
            if dtype.isbuiltin == 1:
                return np.require(raw.view(dtype).reshape(tensor.dims), requirements="A")
            packed = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type)
            packed.raw_data = raw.tobytes()
            return onnx.numpy_helper.to_array(packed)
        except (ValueError, TypeError, KeyError):
            raise InputError(
                "bad_model",
                f"The values of {tensor.name!r} do not fill its shape, so the model or its "
                "external data is truncated or damaged. Export or copy them again.",
            ) from None

    def _inside(self, location: str) -> Path:
        folder = self.path.parent.resolve()
        try:
            file = (folder / location).resolve()
            inside, exists = file.is_relative_to(folder), file.is_file()
        except (OSError, ValueError, RuntimeError):
            inside = exists = False
        if not inside or Path(location).is_absolute() or ".." in Path(location).parts:
            raise InputError(
                "bad_model",
                f"The model's external data {location[:200]!r} lies outside its folder, or is a "
                "link that leads outside. Copy the files themselves into one folder (`cp -L`).",
            )
        if not exists or self.path.is_symlink():  # a link's folder is not the model's own
            raise InputError(
                "bad_model",
                f"The model keeps weights in {location[:200]!r}, which did not come with it. "
                "Give a folder, or a zip or tar archive, that holds both files.",
            )
        return file


def open_model(path: Path) -> OnnxFile:
    """From a .onnx file, or from a folder or an archive that holds one."""
    if not archives.kind(path):
        return OnnxFile(find_model(path)[1] if path.is_dir() else path)
    scratch = Scratch()
    archives.unpack(path, scratch.folder / "model")
    return OnnxFile(find_model(scratch.folder / "model")[1], scratch)


def external_files(path: Path) -> list[Path]:
    """The files beside a .onnx file in which it keeps its weights."""
    return [path.parent / location for location in OnnxFile(path).external]


def _place(tensor: onnx.TensorProto) -> ExternalDataInfo:
    try:
        return ExternalDataInfo(tensor)
    except ValueError as error:
        raise InputError("bad_model", f"The model is damaged ({error}). Export it again.") from None


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Every tensor in a message, wherever the format lets one stand."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto | onnx.StringStringEntryProto):
        for field, value in message.ListFields():
            if field.message_type:
                for inner in value if field.is_repeated else [value]:
                    yield from _tensors(inner)
