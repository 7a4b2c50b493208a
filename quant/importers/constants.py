"""Reads a .tflite file's narrow floats and sparse constants as plain float32 arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from quant.api.errors import InputError
from quant.importers.trained.stored import drop_float_conversions
from quant.ir.graph import Model, Tensor
from quant.ir.grid import Array
from quant.ir.weights import Weight
from quant.ops.roles import has_role

_NARROW_FLOATS = ("float16", "bfloat16", "float8")


def expand_constants(model: Model) -> None:
    for tensor in model.tensors():
        if tensor.sparsity:
            tensor.weight, tensor.sparsity = Weight(_dense(tensor)), None
    for subgraph in model.subgraphs:
        unpacking = [op for op in subgraph.ops if op.kind == "DENSIFY" and op.input(0).is_constant]
        for op in unpacking:
            op.output.weight = op.input(0).weight
            op.output.grid = op.output.grid or op.input(0).grid
        subgraph.ops = [
            op for op in subgraph.ops if not (op.kind == "DENSIFY" and op.output.is_constant)
        ]

    # A custom op may want its operands as they are.
    kept = {
        t
        for op in model.ops()
        if has_role(op, "reads bits") and not has_role(op, "cast")
        for t in (*op.operands, *op.outputs)
    }
    narrow = [t for t in model.tensors() if t.dtype.startswith(_NARROW_FLOATS) and t not in kept]
    for tensor in narrow:
        tensor.dtype = "float32"
        if tensor.weight is not None:
            tensor.weight = tensor.weight.widened("float32", lambda half: half.astype(np.float32))
    for subgraph in model.subgraphs if narrow else ():
        drop_float_conversions(subgraph)


def _dense(tensor: Tensor) -> Array:
    try:
        return _scatter(tensor.values, tensor.shape, tensor.sparsity)
    except (ValueError, TypeError, IndexError, AttributeError, ZeroDivisionError, AssertionError):
        raise InputError(
            "bad_model", f"The sparse tensor {tensor.name} is damaged. Export the model again."
        ) from None


def _scatter(values: Array, shape: tuple[int, ...], sparsity: Any) -> Array:
    """Each level of the traversal is dense or compressed; the last levels are inside blocks."""
    order = [int(level) for level in sparsity.traversalOrder]
    blocked = [] if sparsity.blockMap is None else [int(axis) for axis in sparsity.blockMap]
    levels = dict(zip(order, sparsity.dimMetadata, strict=True))
    blocks = {axis: levels[len(shape) + i].denseSize for i, axis in enumerate(blocked)}
    strides = [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    level_strides = [stride * blocks.get(axis, 1) for axis, stride in enumerate(strides)]
    level_strides += [strides[axis] for axis in blocked]

    positions = np.zeros(1, np.int64)
    for index, level in levels.items():
        if level.arraySegments is None:
            counts = np.full(len(positions), level.denseSize)
            if counts.sum() > np.prod(shape):
                raise ValueError("more values than the tensor has")
            indices = np.tile(np.arange(level.denseSize), len(positions))
        else:
            counts = np.diff(np.asarray(level.arraySegments.values, np.int64))
            indices = np.asarray(level.arrayIndices.values, np.int64)
            if counts.sum() != len(indices):
                raise ValueError("segments and indices disagree")
        positions = np.repeat(positions, counts) + indices * level_strides[index]
    dense = np.zeros(shape, values.dtype)
    dense.reshape(-1)[positions] = values[: len(positions)]
    return dense
