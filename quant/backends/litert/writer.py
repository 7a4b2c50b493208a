"""Writes a model as a .tflite file, with every buffer aligned to 16 bytes."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Callable
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as generated

from quant.backends.litert.options import options_table
from quant.backends.litert.packing import Builder, Table
from quant.backends.litert.schema import OP_CODES, OPTION_2_CODES, OPTION_CODES, TYPE_CODES
from quant.ir.dtypes import OPAQUE_TYPES, PACKED_BITS, numpy_type
from quant.ir.graph import Model, Op, Signature, Subgraph, Tensor
from quant.ir.grid import Array, Grid
from quant.ir.weights import Weight
from quant.ops.registry import definition
from quant.system.pages import release_pages

ALIGNMENT = 16
# A flatbuffer ends at 2 GiB. Past this, weights follow it and are found by offset.
MAX_INLINE_BYTES = (1 << 31) - (1 << 26)


def serialize(model: Model) -> bytes:
    file = io.BytesIO()
    write(model, file)
    return file.getvalue()


def write(model: Model, file: IO[bytes]) -> None:
    """Write to an empty, seekable file. Weights go straight to it, with no copy in between."""
    _Writer(model).write(file)
    if model.appended:
        # A zip archive records positions in the file, so it is written anew.
        with (
            zipfile.ZipFile(io.BytesIO(model.appended)) as old,
            zipfile.ZipFile(file, "w") as new,
        ):
            for member in old.infolist():
                new.writestr(member, old.read(member))


class _Content(NamedTuple):
    """A buffer's bytes are made only when their turn comes, so one filter is held at a time."""

    size: int
    read: Callable[[], bytes | memoryview]

    @classmethod
    def of(cls, tensor: Tensor) -> _Content:
        if tensor.dtype in OPAQUE_TYPES or tensor.sparsity:
            size = tensor.values.nbytes
        else:
            bits = PACKED_BITS.get(tensor.dtype) or 8 * numpy_type(tensor.dtype).itemsize
            size = -(-tensor.size * bits // 8)
        return cls(size, lambda: _raw_bytes(tensor).data)


def _raw_bytes(tensor: Tensor) -> Array:
    raw = np.ascontiguousarray(tensor.values).reshape(-1).view(np.uint8)
    if not (bits := PACKED_BITS.get(tensor.dtype)):
        return raw
    per_byte = 8 // bits
    packed = np.zeros(-(-raw.size // per_byte), np.uint8)
    for place in range(per_byte):
        codes = raw[place::per_byte]
        packed[: codes.size] |= (codes & (2**bits - 1)) << (place * bits)
    return packed


def _vector(values: Any) -> Array:
    return np.array(values, np.int32)


class _Buffer:
    """A Buffer table whose bytes are placed after all the tables, once their size is known."""

    def __init__(self, content: _Content, inline: bool) -> None:
        self.content = content
        self.inline = inline
        self.pointer_from_end = 0

    def Pack(self, builder: Any) -> Any:  # the name that the generated ModelT calls
        generated.BufferStart(builder)
        if self.content.size and self.inline:
            builder.PrependUint32Slot(0, 1, 0)
        elif self.content.size:
            generated.BufferAddSize(builder, self.content.size)
            generated.BufferAddOffset(builder, 1)
        self.pointer_from_end = builder.Offset()
        return generated.BufferEnd(builder)

    def place(self, head: bytearray, end: int) -> int:
        """Point the table at the first aligned place after `end`, and return that place."""
        start = -(-(end + 4) // ALIGNMENT) * ALIGNMENT
        pointer = len(head) - self.pointer_from_end
        # A vector starts at its 4-byte length, and is found relative to the field.
        value, width = (start - 4 - pointer, 4) if self.inline else (start, 8)
        head[pointer : pointer + width] = value.to_bytes(width, "little")
        return start


class _Writer:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.contents = [_Content(0, lambda: b"")]
        self.buffer_indices: dict[tuple[Weight, str], int] = {}
        self.codes: dict[tuple[str, str | None], tuple[int, Any]] = {}

    def write(self, file: IO[bytes]) -> None:
        root = generated.ModelT(version=3, description=self.model.description)
        root.subgraphs = [self._subgraph(subgraph) for subgraph in self.model.subgraphs]
        root.operatorCodes = [code for _, code in self.codes.values()]
        root.signatureDefs = [self._signature(s, root.subgraphs) for s in self.model.signatures]
        root.metadata = [
            generated.MetadataT(name, self._add_buffer(_Content(len(value), partial(bytes, value))))
            for name, value in self.model.metadata.items()
        ]
        inline = sum(content.size for content in self.contents) < MAX_INLINE_BYTES
        root.buffers = [_Buffer(content, inline) for content in self.contents]
        builder = Builder()
        builder.Finish(root.Pack(builder), b"TFL3")
        head = bytearray(builder.Output())

        end, placed = len(head), []
        for buffer in root.buffers:
            if buffer.content.size:
                start = buffer.place(head, end)
                length = (buffer.content.size if inline else 0).to_bytes(4, "little")
                placed.append((length.rjust(start - end, b"\0"), buffer.content))
                end = start + buffer.content.size
        file.write(head)
        for prefix, content in placed:
            file.write(prefix)
            written = file.write(content.read())
            assert written == content.size, "a constant's values do not fit its shape"
            release_pages(written // 4)
        file.write(bytes(ALIGNMENT))  # XNNPACK may read this far past the last weight

    def _add_buffer(self, content: _Content) -> int:
        self.contents.append(content)
        return len(self.contents) - 1

    def _buffer_index(self, tensor: Tensor) -> int:
        if tensor.weight is None:
            return 0
        key = (tensor.weight, tensor.dtype)
        if key not in self.buffer_indices:
            self.buffer_indices[key] = self._add_buffer(_Content.of(tensor))
        return self.buffer_indices[key]

    def _subgraph(self, subgraph: Subgraph) -> Any:
        tensors = subgraph.tensors()
        indices: dict[Tensor | None, int] = {t: index for index, t in enumerate(tensors)}
        indices[None] = -1
        tables = []
        for tensor in tensors:  # the list grows by the scale tensors of blockwise grids
            tables.append(self._tensor(tensor, _quantization(tensor.grid, len(tensors))))
            if tensor.grid and tensor.grid.block:
                tensors.append(_block_scales(tensor, tensor.grid))
        return generated.SubGraphT(
            tensors=tables,
            inputs=_vector([indices[tensor] for tensor in subgraph.inputs]),
            outputs=_vector([indices[tensor] for tensor in subgraph.outputs]),
            operators=[self._op(op, indices) for op in subgraph.ops],
            name=subgraph.name,
        )

    def _tensor(self, tensor: Tensor, quantization: Any) -> Table:
        return Table(
            {
                0: tuple(tensor.shape),
                1: TYPE_CODES[tensor.dtype],
                2: self._buffer_index(tensor),
                3: tensor.name,
                4: quantization,
                5: tensor.is_variable,
                6: tensor.sparsity,
                7: tuple(tensor.open_shape) if tensor.open_shape else None,
                8: not tensor.shape,  # has_rank, which only tells a scalar from an unknown rank
            }
        )

    def _op(self, op: Op, indices: dict[Tensor | None, int]) -> Any:
        key = (op.kind, op.custom_code)
        if key not in self.codes:
            number = OP_CODES[op.kind]
            code = generated.OperatorCodeT(min(number, 127), op.custom_code, 1, number)
            self.codes[key] = len(self.codes), code
        index, code = self.codes[key]
        code.version = max(code.version, op.version, definition(op).first_version)
        inputs, outputs, intermediates = (
            tuple([indices[tensor] for tensor in tensors])
            for tensors in (op.inputs, op.outputs, op.intermediates)
        )
        table = Table({0: index, 1: inputs, 2: outputs, 8: intermediates or None})
        if op.custom_options is not None:
            table[5] = np.frombuffer(op.custom_options, np.uint8)
        if (options := options_table(op)) is not None:
            name = type(options).__name__.removesuffix("T")
            if name in OPTION_CODES:
                table[3], table[4] = OPTION_CODES[name], options
            else:
                table[11], table[12] = OPTION_2_CODES[name], options
        return table

    def _signature(self, signature: Signature, subgraphs: list[Any]) -> Any:
        def ends(positions: dict[str, int], indices: Array) -> list[Any]:
            return [generated.TensorMapT(name, int(indices[p])) for name, p in positions.items()]

        subgraph = subgraphs[signature.subgraph]
        return generated.SignatureDefT(
            ends(signature.inputs, subgraph.inputs),
            ends(signature.outputs, subgraph.outputs),
            signature.key,
            signature.subgraph,
        )


def _block_scales(codes: Tensor, grid: Grid) -> Tensor:
    """Tensors that share their codes share these too: they are a ninth of a 4-bit file."""
    scales = codes.derived(grid.key, lambda _: grid.scale.astype(np.float16))
    return Tensor(f"{codes.name}/scales", scales.shape, "float16", scales.weight)


def _quantization(grid: Grid | None, scales_index: int) -> Any:
    if grid is None:
        return None
    if not grid.block:
        scale = np.ascontiguousarray(grid.scale, np.float32)
        return Table(
            {2: scale, 3: np.ascontiguousarray(grid.zero_point, np.int64), 6: int(grid.axis)}
        )
    return generated.QuantizationParametersT(
        detailsType=generated.QuantizationDetails.BlockwiseQuantization,
        details=generated.BlockwiseQuantizationT(scales_index, -1, grid.block),
    )
