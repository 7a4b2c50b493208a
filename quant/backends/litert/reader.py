"""Reads a .tflite file. Constants are views of the mapped file."""

from __future__ import annotations

import io
import mmap
import struct
import zipfile
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as generated

from quant.api.errors import InputError
from quant.backends.litert.options import callees_in, read_options
from quant.backends.litert.schema import OP_CODES, TYPE_CODES
from quant.ir.dtypes import OPAQUE_TYPES, PACKED_BITS, numpy_type
from quant.ir.graph import Model, Op, Signature, Subgraph, Tensor
from quant.ir.grid import STORAGE_BITS, Array, Grid
from quant.ir.options import Windowed
from quant.ir.weights import Weight
from quant.system.archives import explaining_damage
from quant.system.pages import map_file

MAX_TENSORS = 500_000
MAX_RANK = 16
MAX_APPENDED_BYTES = 256 << 20

_OP_NAMES = {code: name for name, code in OP_CODES.items()}
_TYPE_NAMES = {code: name for name, code in TYPE_CODES.items()}
# What following a damaged file's offsets can raise.
_DAMAGE = (struct.error, LookupError, TypeError, ValueError, OverflowError, AttributeError)


def read_file(path: Path) -> Model:
    return read(map_file(path) if path.stat().st_size else b"")


def subgraph_ends(content: bytes | mmap.mmap, index: int) -> tuple[list[int], list[int]]:
    """The numbers by which an interpreter knows a subgraph's inputs and outputs."""
    table = generated.Model.GetRootAs(content, 0).Subgraphs(index)
    return _integers(table.InputsAsNumpy()), _integers(table.OutputsAsNumpy())


def has_outside_buffers(path: Path) -> bool:
    """Whether any weights follow the flatbuffer, and are found by their offset in the file."""
    root = generated.Model.GetRootAs(map_file(path), 0)
    return any(root.Buffers(index).Offset() > 1 for index in range(root.BuffersLength()))


def read(content: bytes | mmap.mmap) -> Model:
    if content[4:8] != b"TFL3":
        raise InputError("bad_model", "This is not a .tflite file: it lacks the mark TFL3.")
    try:
        return _Reader(content).model()
    except _DAMAGE as error:
        raise InputError(
            "bad_model",
            f"The .tflite file is truncated or damaged ({error}). Export or copy it again.",
        ) from None


def _text(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")


def _integers(vector: Any) -> list[int]:
    """The generated accessors give 0 or None for a vector that is absent."""
    return vector.tolist() if isinstance(vector, np.ndarray) else []


def _constant(tensor: Tensor) -> Array:
    if not tensor.is_constant:
        raise ValueError(f"tensor {tensor.name} has no values")
    return tensor.values


def _unpack_codes(raw: Array, dtype: str, count: int) -> Array:
    bits = PACKED_BITS[dtype]
    top_aligned = raw[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    codes = (top_aligned if dtype == "uint4" else top_aligned.view(np.int8)) >> (8 - bits)
    return codes.view(np.int8).reshape(-1)[:count]


class _Reader:
    def __init__(self, content: bytes | mmap.mmap) -> None:
        self.content = content
        self.root = generated.Model.GetRootAs(content, 0)
        self.tables_left = 4 * MAX_TENSORS
        self.buffers = [self._buffer(buffer) for buffer in self._each(self.root, "Buffers")]
        self.codes = [
            generated.OperatorCodeT.InitFromObj(code)
            for code in self._each(self.root, "OperatorCodes")
        ]
        self.constants: dict[tuple[object, ...], Weight] = {}

    def _each(self, table: Any, vector: str) -> list[Any]:
        count = getattr(table, f"{vector}Length")()
        self.tables_left -= count
        if count > min(MAX_TENSORS, len(self.content) // 4) or self.tables_left < 0:
            raise ValueError(f"it lists {count} {vector.lower()}; the limit is {MAX_TENSORS}")
        return list(map(getattr(table, vector), range(count)))

    def model(self) -> Model:
        subgraphs = [self._subgraph(table) for table in self._each(self.root, "Subgraphs")]
        if not subgraphs:
            raise ValueError("it has no graph")
        model = Model(
            subgraphs,
            [self._signature(table) for table in self._each(self.root, "SignatureDefs")],
            {
                _text(entry.Name()): self.buffers[entry.Buffer()].tobytes()
                for entry in self._each(self.root, "Metadata")
            },
            _text(self.root.Description()),
            self._appended(),
        )
        if any(not 0 <= i < len(subgraphs) for op in model.ops() for i in op.callees):
            raise ValueError("an op calls a graph that is not there")
        return model

    def _at(self, offset: int, size: int) -> Array:
        return np.frombuffer(self.content, np.uint8, size, offset)

    def _buffer(self, table: Any) -> Array:
        if table.DataLength():
            return np.asarray(table.DataAsNumpy())
        return self._at(table.Offset(), table.Size()) if table.Offset() > 1 else self._at(0, 0)

    def _appended(self) -> bytes:
        if self.content.find(b"PK\x05\x06", max(0, len(self.content) - (1 << 16) - 22)) < 0:
            return b""
        file: Any = (
            self.content if isinstance(self.content, mmap.mmap) else io.BytesIO(self.content)
        )
        try:
            members = zipfile.ZipFile(file).infolist()
        except (zipfile.BadZipFile, NotImplementedError):  # weights that look like the end mark
            return b""
        if not members:
            return b""
        if sum(member.file_size for member in members) > MAX_APPENDED_BYTES:
            raise InputError(
                "too_large",
                f"The files appended to the model unpack to more than {MAX_APPENDED_BYTES:,} "
                "bytes, the limit. Remove the large ones.",
            )
        appended = bytes(self.content[min(m.header_offset for m in members) :])
        try:  # now, so that the writer does not meet the damage at the end of the job
            with explaining_damage(), zipfile.ZipFile(io.BytesIO(appended)) as archive:
                for member in archive.infolist():
                    archive.read(member)
        except InputError:
            raise ValueError("the files appended to it cannot be read") from None
        return appended

    def _subgraph(self, table: Any) -> Subgraph:
        tables = self._each(table, "Tensors")
        tensors = dict(enumerate(map(self._tensor, tables)))
        for tensor, tensor_table in zip(tensors.values(), tables, strict=True):
            tensor.grid = self._grid(tensor_table.Quantization(), tensor, tensors)
        inputs, outputs = _integers(table.InputsAsNumpy()), _integers(table.OutputsAsNumpy())
        return Subgraph(
            [tensors[index] for index in inputs],
            [tensors[index] for index in outputs],
            [self._op(op, tensors) for op in self._each(table, "Operators")],
            _text(table.Name()),
        )

    def _tensor(self, table: Any) -> Tensor:
        shape = tuple(_integers(table.ShapeAsNumpy()))
        tensor = Tensor(_text(table.Name()), shape, _TYPE_NAMES[table.Type()])
        if len(shape) > MAX_RANK or min(shape, default=0) < 0:
            raise ValueError(f"tensor {tensor.name} has an impossible shape")
        if table.ExternalBuffer():
            raise InputError(
                "unsupported_model",
                f"Tensor {tensor.name} keeps its values in another file. "
                "Export the model with its weights inside.",
            )
        open_shape = tuple(_integers(table.ShapeSignatureAsNumpy()))
        tensor.open_shape = open_shape if -1 in open_shape else None
        tensor.is_variable = bool(table.IsVariable())
        if sparsity := table.Sparsity():
            tensor.sparsity = generated.SparsityParametersT.InitFromObj(sparsity)
        if (buffer := table.Buffer()) and self.buffers[buffer].size:
            key = (buffer, tensor.dtype, shape)
            if key not in self.constants:
                self.constants[key] = Weight(self._values(self.buffers[buffer], tensor))
            tensor.weight = self.constants[key]
        return tensor

    def _values(self, raw: Array, tensor: Tensor) -> Array:
        if tensor.dtype in OPAQUE_TYPES:
            return raw
        if tensor.dtype in PACKED_BITS:
            return _unpack_codes(raw, tensor.dtype, tensor.size).reshape(tensor.shape)
        values = raw.view(numpy_type(tensor.dtype))
        return values if tensor.sparsity else values[: prod(tensor.shape)].reshape(tensor.shape)

    def _grid(self, table: Any, tensor: Tensor, tensors: dict[int, Tensor]) -> Grid | None:
        if table is None or tensor.dtype not in STORAGE_BITS:
            return None
        if table.DetailsType() == generated.QuantizationDetails.BlockwiseQuantization:
            details = generated.QuantizationParametersT.InitFromObj(table).details
            scales = np.asarray(_constant(tensors[details.scales]), np.float32)
            scales = scales.reshape(tensor.shape[0], tensor.shape[1] // max(details.blockSize, 1))
            return replace(Grid.full(tensor.dtype, scales), block=details.blockSize)
        if not table.ScaleLength():
            return None
        scales, axis = table.ScaleAsNumpy(), table.QuantizedDimension()
        axis = 0 if len(tensor.shape) == 1 else axis  # old converters gave biases the filter's axis
        if scales.size > 1 and tensor.shape[axis] != scales.size:
            raise ValueError(f"tensor {tensor.name} has {scales.size} scales")
        return Grid.full(tensor.dtype, scales, table.ZeroPointAsNumpy(), axis)

    def _op(self, table: Any, tensors: dict[int, Tensor]) -> Op:
        op = generated.OperatorT.InitFromObj(table)
        code = self.codes[op.opcodeIndex]
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        if number not in _OP_NAMES:
            raise ValueError(f"operator number {number} is unknown to this version of LiteRT")
        stored = op.builtinOptions or op.builtinOptions2
        options = read_options(_OP_NAMES[number], stored)
        if isinstance(options, Windowed) and min(options.strides) < 1:
            raise ValueError(f"a {_OP_NAMES[number]} has no stride")
        custom_options = op.customOptions
        if op.largeCustomOptionsOffset > 1:
            custom_options = self._at(op.largeCustomOptionsOffset, op.largeCustomOptionsSize)
        return Op(
            _OP_NAMES[number],
            [None if index == -1 else tensors[index] for index in _integers(op.inputs)],
            [tensors[index] for index in _integers(op.outputs)],
            options,
            _text(code.customCode) if number == OP_CODES["CUSTOM"] else None,
            None if custom_options is None else bytes(custom_options),
            [tensors[index] for index in _integers(op.intermediates)],
            code.version,
            callees=callees_in(stored),
        )

    def _signature(self, table: Any) -> Signature:
        def positions(vector: str, indices: list[int]) -> dict[str, int]:
            ends = self._each(table, vector)
            return {_text(end.Name()): indices.index(end.TensorIndex()) for end in ends}

        if table.SubgraphIndex() >= self.root.SubgraphsLength():
            raise ValueError("a signature names a graph that is not there")
        inputs, outputs = subgraph_ends(self.content, table.SubgraphIndex())
        return Signature(
            _text(table.SignatureKey()),
            table.SubgraphIndex(),
            positions("Inputs", inputs),
            positions("Outputs", outputs),
        )
