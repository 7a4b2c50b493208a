"""Remembers which real values each tensor of integer codes stands for.

A quantizing node gives both: a trained grid's marker, and the ops that would compute its codes.
A node that only reads the codes back takes the marker's result, and those ops are dropped unread.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from quant.importers.onnx.builder import Builder
from quant.importers.onnx.refusals import Unsupported
from quant.importers.onnx.tensors import PACKED_TYPES, SMALL_INTEGERS, constant
from quant.ir.graph import Op, Tensor
from quant.ir.grid import Array, TrainedGrid, along

CODE_TYPES = (*SMALL_INTEGERS, *PACKED_TYPES)


@dataclass(frozen=True, eq=False)
class Coding:
    """real = scale * (code - zero_point). The arrays have one value, or lie along `axis`.

    With a `block` they have the tensor's rank, and a value for each block of `axis`.
    """

    dtype: str
    scale: Array
    zero_point: Array
    axis: int | None = None
    block: int = 0

    def spread(self, values: Array, shape: tuple[int, ...]) -> Array:
        """The scales or the zero points, shaped to broadcast against the tensor."""
        if not self.block or self.axis is None:
            return along(values, self.axis or 0, len(shape))
        return values.take(np.arange(shape[self.axis]) // self.block, self.axis)

    def equals(self, other: Coding) -> bool:
        return (
            (self.axis, self.block) == (other.axis, other.block)
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero_point, other.zero_point)
        )

    def grid(self, name: str, op: str, low: int, high: int) -> TrainedGrid:
        """The trained grid whose codes go from `low` to `high`."""
        scale, zero = np.abs(self.scale).ravel(), self.zero_point.ravel()
        bits, narrow = max((high - low).bit_length(), 2), (high - low) % 2 == 0
        return TrainedGrid(
            name, op, bits, narrow, scale, zero, low - zero, high - zero, self.axis, "even"
        )


@dataclass(frozen=True)
class _Coded:
    coding: Coding
    limits: tuple[int, int]
    source: Tensor  # before rounding
    real: Tensor


class Codes:
    """`weights` has the values of each grid of a constant, by which it is found again later."""

    def __init__(self) -> None:
        self.coded: dict[Tensor, _Coded] = {}
        self.limits: dict[Tensor, tuple[int, int]] = {}  # of constants that a Clip has narrowed
        self.weights: dict[TrainedGrid, Array] = {}
        self.blockwise: dict[TrainedGrid, tuple[Array, Coding]] = {}

    def quantize(
        self, g: Builder, x: Tensor, coding: Coding, limits: tuple[int, int] | None = None
    ) -> Tensor:
        limits = limits or _limits(coding.dtype)
        if x.is_constant:
            scale, zero = (coding.spread(v, x.shape) for v in (coding.scale, coding.zero_point))
            codes = np.clip(np.rint(x.values / scale) + zero, *limits).astype(np.int32)
            return constant(x.name, codes.astype(_numpy_type(coding.dtype)))
        if coding.block:
            raise Unsupported("with a scale per block of an activation")
        real = Tensor(f"{g.scope}/rounded", x.shape)
        g.append(Op.marker(x, real, coding.grid(g.scope, "QuantizeLinear", *limits)))
        return self._codes(g, _Coded(coding, limits, x, real))

    def _codes(self, g: Builder, coded: _Coded) -> Tensor:
        coding, shape = coded.coding, coded.real.shape
        steps = g.apply("ROUND", g.apply("DIV", coded.real, coding.spread(coding.scale, shape)))
        steps = g.add(steps, coding.spread(coding.zero_point, shape))
        codes = g.op("CAST", [steps], shape, coding.dtype)
        self.coded[codes] = coded
        return codes

    def dequantize(self, g: Builder, codes: Tensor, coding: Coding) -> Tensor:
        if (coded := self.coded.get(codes)) and coded.coding.equals(coding):
            return coded.real
        scale, zero = (coding.spread(v, codes.shape) for v in (coding.scale, coding.zero_point))
        if codes.is_constant:
            centred = codes.values.astype(np.float32) - zero.astype(np.float32)
            real = Tensor.constant(codes.name, centred * scale)
            self._note_weights(g.scope, codes, coding, real.values)
            return real
        real = g.mul(g.sub(g.cast(codes, "float32"), zero), scale)
        if codes.dtype not in CODE_TYPES or coding.block:
            return real
        return self.coded[self.quantize(g, real, coding)].real

    def _note_weights(self, name: str, codes: Tensor, coding: Coding, values: Array) -> None:
        if codes.dtype not in CODE_TYPES:  # a bias, whose grid follows from the others
            return
        low, high = self.limits.get(codes) or _limits(codes.dtype)
        if codes not in self.limits and low < 0 and codes.values.astype(np.int32).min() > low:
            low += 1  # the lowest code is unused, as in a narrow range
        grid = coding.grid(name, "DequantizeLinear", low, high)
        if coding.block:
            self.blockwise[grid] = values, coding
        else:
            self.weights[grid] = values

    def clipped(self, g: Builder, codes: Tensor, low: float, high: float) -> Tensor | None:
        """A Clip of codes is how fewer bits and a narrow range are exported. None for others."""
        coded = self.coded.get(codes)
        if codes.dtype not in CODE_TYPES or not (coded or codes.is_constant):
            return None
        before = coded.limits if coded else self.limits.get(codes) or _limits(codes.dtype)
        limits = int(max(low, before[0])), int(min(high, before[1]))
        if coded:
            zero = coded.coding.zero_point
            holds_zero = limits[0] <= zero.min() and zero.max() <= limits[1]
            usable = holds_zero and limits[0] < limits[1]
            return self.quantize(g, coded.source, coded.coding, limits) if usable else None
        result = codes.with_values(np.clip(codes.values, *limits).astype(codes.values.dtype))
        self.limits[result] = limits
        return result

    def passed_on(
        self, g: Builder, moving: list[Tensor], move: Callable[[list[Tensor]], list[Tensor]]
    ) -> list[Tensor] | None:
        """The results of an op that moves codes on one grid, from moving their real values."""
        found = [coded for tensor in moving if (coded := self.coded.get(tensor))]
        if len(found) < len(moving) or not all(
            coded.coding.axis is None and coded.coding.equals(found[0].coding) for coded in found
        ):
            return None
        limits = min(coded.limits[0] for coded in found), max(coded.limits[1] for coded in found)
        moved = move([coded.real for coded in found])
        return [self._codes(g, _Coded(found[0].coding, limits, real, real)) for real in moved]


def _numpy_type(dtype: str) -> np.dtype[np.generic]:
    return np.dtype(getattr(ml_dtypes, dtype, dtype))


def _limits(dtype: str) -> tuple[int, int]:
    count = 2 ** int(dtype.rpartition("int")[2])
    return (0, count - 1) if dtype.startswith("u") else (-count // 2, count // 2 - 1)
