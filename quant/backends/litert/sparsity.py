"""Unpacks sparse constants, as the schema's SparsityParameters describe them."""

from __future__ import annotations

from typing import Any

import numpy as np

from quant.api.errors import InputError
from quant.ir.graph import Tensor
from quant.ir.grid import Array


def dense_values(tensor: Tensor) -> Array:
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
