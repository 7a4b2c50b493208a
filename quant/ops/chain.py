"""Spells a result with a few ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from quant.ir.graph import Op, Shape, Tensor
from quant.ir.options import (
    Activation,
    Arithmetic,
    Concatenation,
    DepthwiseConv2D,
    FullyConnected,
    IndexType,
    MirrorPad,
    Options,
    Reducer,
    Squeeze,
    StridedSlice,
)

_MAX_SLICES = 256


class Chain:
    """Collects the ops that compute one result, naming the tensors in between after it."""

    def __init__(self, result: Tensor) -> None:
        self.result = result
        self.ops: list[Op] = []

    def constant(self, role: str, values: Any, dtype: str = "float32") -> Tensor:
        return Tensor.constant(f"{self.result.name}/{role}", values, dtype)

    def add(
        self,
        role: str,
        kind: str,
        inputs: Sequence[Tensor | None],
        shape: Shape,
        options: Options | None = None,
        dtype: str = "float32",
    ) -> Tensor:
        output = Tensor(f"{self.result.name}/{role}", shape, dtype)
        self.ops.append(Op(kind, list(inputs), [output], options))
        return output

    def apply(self, kind: str, *operands: Tensor, activation: Activation = "NONE") -> Tensor:
        """An op that works value by value."""
        options = Arithmetic(activation=activation) if kind in ("ADD", "SUB", "MUL") else None
        shape = np.broadcast_shapes(*(tensor.shape for tensor in operands))
        role = f"{kind.lower()}{len(self.ops)}"
        return self.add(role, kind, operands, shape, options, operands[-1].dtype)

    def with_number(self, kind: str, tensor: Tensor, number: float) -> Tensor:
        return self.apply(kind, tensor, self.constant(f"number{len(self.ops)}", number))

    def clipped(self, tensor: Tensor, low: float, high: float) -> Tensor:
        return self.with_number("MINIMUM", self.with_number("MAXIMUM", tensor, low), high)

    def dense(
        self,
        role: str,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None = None,
        activation: Activation = "NONE",
    ) -> Tensor:
        """x times the transposed weights, along its last axis."""
        options = FullyConnected(keep_num_dims=len(x.shape) != 2, activation=activation)
        shape = (*x.shape[:-1], weights.shape[0])
        return self.add(role, "FULLY_CONNECTED", [x, weights, bias], shape, options)

    def affine(self, role: str, tensor: Tensor, gain: Any, offset: Any) -> Tensor:
        """gain * x + offset per channel, as a 1x1 depthwise filter, whose one weight is exact."""
        channels = tensor.shape[-1]
        image = len(tensor.shape) == 4
        shape = tensor.shape if image else (1, 1, tensor.size // channels, channels)
        inputs = [
            self.reshape(f"{role}_in", tensor, shape),
            self.constant(f"{role}_gain", np.broadcast_to(gain, (1, 1, 1, channels))),
            self.constant(f"{role}_offset", np.broadcast_to(offset, channels)),
        ]
        result = self.add(
            role, "DEPTHWISE_CONV_2D", inputs, shape, DepthwiseConv2D(padding="VALID")
        )
        return self.reshape(f"{role}_out", result, tensor.shape)

    def reshape(self, role: str, tensor: Tensor, shape: Shape) -> Tensor:
        if tensor.shape == shape:
            return tensor
        sizes = self.constant(f"{role}_shape", shape, "int32")
        return self.add(role, "RESHAPE", [tensor, sizes], shape, dtype=tensor.dtype)

    def shaped(self, tensor: Tensor, *shape: int) -> Tensor:
        """Like `reshape`, with no op for a constant."""
        role = f"shaped{len(self.ops)}"
        if tensor.weight is None:
            return self.reshape(role, tensor, shape)
        weight = tensor.weight.derived(shape, lambda values: values.reshape(shape))
        return Tensor(f"{self.result.name}/{role}", shape, tensor.dtype, weight)

    def moved(
        self,
        kind: str,
        tensor: Tensor,
        constants: list[Any],
        shape: Any,
        options: Options | None = None,
    ) -> Tensor:
        """An op on one tensor, whose other operands are int32 constants."""
        role = f"{kind.lower()}{len(self.ops)}"
        operands = [self.constant(f"{role}_{i}", c, "int32") for i, c in enumerate(constants)]
        return self.add(
            role, kind, [tensor, *operands], tuple(map(int, shape)), options, tensor.dtype
        )

    def along_last_axis(self, kind: str, tensor: Tensor) -> Tensor:
        """A reduction, which keeps that axis."""
        last, shape = len(tensor.shape) - 1, (*tensor.shape[:-1], 1)
        return self.moved(kind, tensor, [[last]], shape, Reducer(keep_dims=True))

    def transposed(self, tensor: Tensor, *order: int) -> Tensor:
        if list(order) == sorted(order):
            return tensor
        return self.moved("TRANSPOSE", tensor, [order], [tensor.shape[axis] for axis in order])

    def padded(self, tensor: Tensor, amounts: list[list[int]], mirrored: bool = False) -> Tensor:
        if not np.any(amounts):
            return tensor
        kind, options = ("MIRROR_PAD", MirrorPad(mode="SYMMETRIC")) if mirrored else ("PAD", None)
        return self.moved(kind, tensor, [amounts], np.sum(amounts, axis=1) + tensor.shape, options)

    def joined(self, parts: list[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        role, options = f"joined{len(self.ops)}", Concatenation(axis=axis)
        return self.add(role, "CONCATENATION", parts, tuple(shape), options, parts[0].dtype)

    def taken(self, tensor: Tensor, axis: int, indices: Any) -> Tensor | None:
        """The values at known indices of one axis. None if that needs too many slices."""
        picks, size = np.ravel(indices).tolist(), tensor.shape[axis]
        if picks == list(range(size)):
            return tensor
        outer, inner = prod(tensor.shape[:axis]), prod(tensor.shape[axis + 1 :])
        # NPUs stride along the height and the width, so the axis becomes the width.
        rows, steps = self.shaped(tensor, 1, outer, size, inner), set(np.diff(picks).tolist())
        breaks = [place for place, step in enumerate(np.diff(picks), 1) if step != 1]
        if picks == np.repeat(range(size), copies := len(picks) // size).tolist():
            result = self.moved("TILE", rows, [[1, 1, 1, copies]], (1, outer, size, inner * copies))
        elif len(steps) == 1 and min(steps) > 1:
            bounds = [[0, 0, picks[0], 0], [1, outer, picks[-1] + 1, inner], [1, 1, min(steps), 1]]
            shape = 1, outer, len(picks), inner
            result = self.moved("STRIDED_SLICE", rows, bounds, shape, StridedSlice())
        elif len(breaks) < _MAX_SLICES:
            parts = []
            for start, end in pairwise([0, *breaks, len(picks)]):
                shape = 1, outer, end - start, inner
                parts.append(self.moved("SLICE", rows, [[0, 0, picks[start], 0], shape], shape))
            result = self.joined(parts, 2)
        else:
            return None
        return self.shaped(result, *tensor.shape[:axis], len(picks), *tensor.shape[axis + 1 :])

    def finish(self, last: Tensor | None = None) -> list[Op]:
        """The ops, the last of which now writes the result. `last` may be in another shape."""
        is_written_last = bool(self.ops) and self.ops[-1].outputs == [last]
        if last is not None and not (is_written_last and last.shape == self.result.shape):
            self.moved("RESHAPE", last, [self.result.shape], self.result.shape)
        self.ops[-1].outputs = [self.result]
        return self.ops


def picking(op: Op, indices: Mapping[int, Any]) -> list[Op] | None:
    """Slices for an op that picks known indices along some axes of its first operand."""
    chain, tensor = Chain(op.output), op.input(0)
    for axis, picks in indices.items():
        if (part := chain.taken(tensor, axis, picks)) is None:
            return None
        tensor = part
    return chain.finish(tensor)


def identity(tensor: Tensor, result: Tensor) -> list[Op]:
    """Ops that copy a tensor. The format has no op for just that."""
    if not tensor.shape:
        return [Op("SQUEEZE", [tensor], [result], Squeeze())]
    if not tensor.open_shape:
        sizes = Chain(result).constant("shape", tensor.shape, "int32")
        return [Op("RESHAPE", [tensor, sizes], [result])]
    sizes = Tensor(f"{result.name}/shape", (len(tensor.shape),), "int32")
    measure = Op("SHAPE", [tensor], [sizes], IndexType())
    return [measure, Op("RESHAPE", [tensor, sizes], [result])]
