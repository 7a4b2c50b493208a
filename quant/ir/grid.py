"""Grids: the real values that integer codes stand for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Range = tuple[float, float]
EVERYTHING: Range = (-np.inf, np.inf)

STORAGE_BITS = {"int2": 2, "int4": 4, "int8": 8, "uint8": 8, "int16": 16, "int32": 32, "int64": 64}


def code_limits(dtype: str) -> tuple[int, int]:
    bits = STORAGE_BITS[dtype]
    return (0, 2**bits - 1) if dtype == "uint8" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def clip_range(span: Range, limits: Range) -> Range:
    return min(max(span[0], limits[0]), limits[1]), max(min(span[1], limits[1]), limits[0])


def along(values: Array, axis: int, rank: int) -> Array:
    """Shape one value per channel, or a single value, to broadcast against a tensor."""
    if values.size == 1:
        return values.reshape(())
    return values.reshape([-1 if index == axis % rank else 1 for index in range(rank)])


@dataclass(frozen=True, eq=False)
class Grid:
    """real = scale * (code - zero_point), with codes from `low` to `high` stored as `dtype`.

    There is one scale, or one per index of `axis`, or one per `block` of a matrix's rows.
    """

    dtype: str
    scale: Array
    zero_point: Array
    low: int
    high: int
    axis: int = 0
    block: int = 0

    @classmethod
    def full(cls, dtype: str, scale: Array | float, zero_point: Any = 0, axis: int = 0) -> Grid:
        """The grid that uses every code of its type."""
        scales = np.atleast_1d(np.asarray(scale, np.float32))
        zero_points = np.broadcast_to(np.asarray(zero_point, np.int64), scales.shape)
        return cls(dtype, scales, zero_points, *code_limits(dtype), axis)

    @property
    def step(self) -> float:
        return float(self.scale.flat[0])

    @property
    def zero(self) -> int:
        return int(self.zero_point.flat[0])

    @property
    def per_axis(self) -> bool:
        return self.scale.size > 1

    @property
    def num_bits(self) -> int:
        return (self.high - self.low).bit_length()

    @property
    def range(self) -> tuple[float, float]:
        lowest = self.scale * (self.low - self.zero_point.astype(np.float64))
        highest = self.scale * (self.high - self.zero_point.astype(np.float64))
        return float(lowest.min()), float(highest.max())

    @cached_property
    def key(self) -> tuple[object, ...]:
        """Equal for grids on which the same codes mean the same values."""
        axis = self.axis if self.per_axis else 0
        zero_points = self.zero_point.tobytes() if self.zero_point.any() else b""
        return self.dtype, self.scale.tobytes(), zero_points, axis, self.block

    def with_step(self, step: float) -> Grid:
        return replace(self, scale=np.array([step], np.float32))

    def _beside_steps(self, values: Array) -> tuple[Array, Array]:
        """The values and the scales, shaped to broadcast against each other."""
        if self.block:
            return values.reshape(*self.scale.shape, self.block), self.scale[..., None]
        return values, along(self.scale, self.axis, values.ndim)

    def encode(self, values: Array) -> Array:
        wide = STORAGE_BITS[self.dtype] > 16
        grouped, steps = self._beside_steps(values)
        codes = np.asarray(grouped / steps.astype(float if wide else np.float32))
        codes = codes.reshape(values.shape) if self.block else codes
        np.rint(codes, out=codes)
        if self.zero_point.any():
            codes += along(self.zero_point, self.axis, values.ndim).astype(codes.dtype)
        np.clip(codes, self.low, self.high, out=codes)
        return codes.astype("int8" if STORAGE_BITS[self.dtype] < 8 else self.dtype)

    def decode(self, codes: Array) -> Array:
        values = codes.astype(np.float32)
        if self.zero_point.any():
            values -= along(self.zero_point, self.axis, codes.ndim).astype(np.float32)
        grouped, steps = self._beside_steps(values)
        grouped *= steps
        return grouped.reshape(values.shape)


@dataclass(frozen=True, eq=False)
class TrainedGrid:
    """A fake-quant node of the source: real = scale * k, for centred codes k in `low`..`high`.

    The arrays hold one value, or one per index of `axis` of the node's input.
    """

    name: str
    op: str
    num_bits: int
    narrow_range: bool
    scale: Array
    zero_point: Array  # as the source op counts its codes
    low: Array
    high: Array
    axis: int | None = None
    ties: Literal["up", "even"] = "up"
    inverse: Array | None = None  # the source op multiplies by this, if it does not divide by scale

    @property
    def range(self) -> Range:
        return float(np.min(self.low * self.scale)), float(np.max(self.high * self.scale))


@dataclass(frozen=True, eq=False)
class TrainedWeights:
    """A constant's values are whole multiples of `scale`: one value, or one per index of `axis`.

    That differs from the node's own scale after a transpose or a folded batch norm. With a
    `block`, the constant is a matrix, and has a scale for each block of each row.
    """

    node: TrainedGrid
    scale: Array
    axis: int
    block: int = 0

    def varies_only_along(self, axis: int) -> bool:
        """If so, the other axes may be merged or reordered and the grid still holds."""
        return self.scale.size == 1 or (self.axis == axis and not self.block)
