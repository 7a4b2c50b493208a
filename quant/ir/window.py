"""The geometry of ops that slide a window over an image."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from quant.ir.graph import Op, Shape
from quant.ir.grid import Array
from quant.ir.options import Pool2D, Windowed

Pair = tuple[int, int]


def window_count(size: int, taps: int, stride: int, dilation: int, same: bool) -> int:
    return -(-(size if same else size - (taps - 1) * dilation) // stride)


@dataclass(frozen=True)
class Window:
    """Maps positions of a `coarse` image to windows in a `fine` one. Pairs are (row, column)."""

    fine: Pair
    coarse: Pair
    taps: Pair
    strides: Pair
    dilations: Pair
    same: bool

    @classmethod
    def of(cls, op: Op, fine: Shape, coarse: Shape | None = None) -> Window:
        """For a pool, or an op with a filter of [_, rows, columns, _] as its second operand."""
        options = op.options_as(Windowed)
        if isinstance(options, Pool2D):
            taps = options.filter_height, options.filter_width
        else:
            taps = op.input(1).shape[1], op.input(1).shape[2]
        same, sides = options.padding == "SAME", (fine[-3], fine[-2])
        rows, columns = (
            coarse[-3:-1]
            if coarse
            else map(
                partial(window_count, same=same), sides, taps, options.strides, options.dilations
            )
        )
        return cls(sides, (rows, columns), taps, options.strides, options.dilations, same)

    @property
    def padding(self) -> list[list[int]]:
        """The rows and the columns by which the windows overhang, before and after."""
        amounts = []
        for axis in (0, 1):
            reach = (self.taps[axis] - 1) * self.dilations[axis] + 1
            total = max((self.coarse[axis] - 1) * self.strides[axis] + reach - self.fine[axis], 0)
            before = total // 2 if self.same else 0
            amounts.append([before, total - before])
        return amounts

    @property
    def is_padded(self) -> bool:
        return bool(np.any(self.padding))

    def _starts(self, axis: int) -> list[int]:
        """Where each tap of the first window lies."""
        before = self.padding[axis][0]
        return [tap * self.dilations[axis] - before for tap in range(self.taps[axis])]

    def _slices(self, axis: int) -> Iterator[tuple[int, slice, slice]]:
        stride = self.strides[axis]
        for tap, start in enumerate(self._starts(axis)):
            first = max(0, -(start // stride))
            end = min(self.coarse[axis], (self.fine[axis] - 1 - start) // stride + 1)
            if first < end:
                fine = slice(start + first * stride, start + (end - 1) * stride + 1, stride)
                yield tap, fine, slice(first, end)

    def overlaps(self) -> Iterator[tuple[int, int, tuple[slice, ...], tuple[slice, ...]]]:
        """Each tap's row and column, and the parts of the two images that it connects."""
        for row, fine_rows, coarse_rows in self._slices(0):
            for column, fine_columns, coarse_columns in self._slices(1):
                batch = slice(None)
                yield (
                    row,
                    column,
                    (batch, fine_rows, fine_columns),
                    (batch, coarse_rows, coarse_columns),
                )

    def sources(self, positions: Array) -> tuple[Array, Array]:
        """For flat coarse positions, each tap's flat fine position, and whether it is padding."""
        image, row, column = np.unravel_index(positions, (1 << 30, *self.coarse))
        rows = (row[:, None] * self.strides[0] + self._starts(0))[:, :, None]
        columns = (column[:, None] * self.strides[1] + self._starts(1))[:, None, :]
        outside = (rows < 0) | (rows >= self.fine[0]) | (columns < 0) | (columns >= self.fine[1])
        places = (image[:, None, None] * self.fine[0] + rows) * self.fine[1] + columns
        count = len(positions)
        return np.where(outside, 0, places).reshape(count, -1), outside.reshape(count, -1)
