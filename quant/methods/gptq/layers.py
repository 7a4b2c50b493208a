"""Sees convolutions and dense layers alike: as matrices, and the rows that they multiply."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import numpy as np

from quant.ir.graph import Op, Tensor
from quant.ir.grid import Array, Grid
from quant.ir.window import Window
from quant.methods.region import Batch
from quant.ops.roles import filter_layout


@dataclass(frozen=True)
class Layer:
    """Filters that read one input in the same way, as queries, keys and values do."""

    ops: list[Op]
    place: int  # of the first, in its subgraph
    most_rows: int
    shares: Array | None = None  # how much each position of a sample matters
    skip: Tensor | None = None  # the residual stream, to which its result is added
    looked_up: bool = False  # its weights are a table too
    has_gain: bool = False  # a norm before it can scale its input for free

    @property
    def source(self) -> Tensor:
        return self.ops[0].input(0)

    @property
    def is_dense(self) -> bool:
        return filter_layout(self.ops[0]) == "dense"

    @property
    def is_depthwise(self) -> bool:
        return filter_layout(self.ops[0]) == "depthwise"

    @property
    def groups(self) -> int:
        if self.is_dense:
            return 1
        return self.source.shape[3] // (1 if self.is_depthwise else self.ops[0].input(1).shape[3])

    def matrix(self, op: Op) -> Array:
        """A filter as [groups, rows, columns]."""
        weights = op.input(1).values
        if self.is_depthwise:
            weights = np.moveaxis(weights, 3, 0)
        return weights.reshape(self.groups, len(weights) // self.groups, -1)

    def filter(self, op: Op, matrix: Array) -> Array:
        shape = op.input(1).shape
        if self.is_depthwise:
            matrix = matrix.reshape(shape[3], -1).T
        return np.ascontiguousarray(matrix.reshape(shape))

    def patches(self, values: Batch, grid: Grid | None) -> Array:
        """What the filters read, as [groups, positions, columns]."""
        op = self.ops[0]
        if self.is_dense:
            return self.rows(values, grid, op.input(1).shape[1])
        assert isinstance(values, np.ndarray)
        window = Window.of(op, values.shape, op.output.shape)
        places, outside = window.sources(self._positions(len(values) * prod(op.output.shape[:-1])))
        taps = values.reshape(-1, values.shape[-1]).take(places, axis=0)
        taps[outside] = grid.zero if grid else 0
        taps = taps.reshape(*places.shape, self.groups, -1).transpose(2, 0, 1, 3)
        patches = np.ascontiguousarray(taps).reshape(self.groups, len(places), -1)
        return grid.decode(patches) if grid else patches

    def rows(self, values: Batch, grid: Grid | None, width: int) -> Array:
        if isinstance(values, list):
            values = np.concatenate([sample.reshape(-1, width) for sample in values])
        rows = values.reshape(-1, width)
        if self.shares is not None or len(rows) > self.most_rows:
            rows = rows[self._positions(len(rows))]
        return (grid.decode(rows) if grid else rows)[None]

    def _positions(self, total: int) -> Array:
        """A random choice that favours the positions that matter, such as tokens over padding."""
        count, random = min(self.most_rows, total), np.random.default_rng(0)
        if self.shares is None:
            return np.sort(random.choice(total, count, replace=False))
        # Evenly spaced draws take a position as often as its share says, give or take one.
        each = len(self.shares)
        ladder = np.cumsum(np.tile(self.shares + 0.2 / each, total // each))
        draws = (np.arange(count) + random.random(count)) * ladder[-1] / count
        return np.asarray(np.searchsorted(ladder, draws))


@dataclass(frozen=True)
class Parts:
    """Deals a matrix's columns out to parts, each of which has a Hessian of its own.

    Work grows with the cube of a part's columns, and few rows say little about many columns.
    Dealing in turn keeps a channel's taps together.
    """

    columns: int
    count: int
    unit: int  # so many columns in a row stay together

    def split(self, matrix: Array) -> Array:
        """[groups, rows, columns] as [groups * parts, rows, fewer], filled up with zeros."""
        if self.count == 1:
            return matrix
        matrix = np.pad(matrix, [(0, 0), (0, 0), (0, -self.columns % (self.count * self.unit))])
        dealt = np.moveaxis(matrix.reshape(*matrix.shape[:2], -1, self.count, self.unit), 3, 1)
        return dealt.reshape(len(matrix) * self.count, matrix.shape[1], -1)

    def join(self, parts: Array, block: int = 1) -> Array:
        """The reverse, for values that each stand for a `block` of columns."""
        if self.count == 1:
            return parts
        dealt = parts.reshape(
            -1, self.count, parts.shape[1], parts.shape[2] * block // self.unit, self.unit // block
        )
        joined = np.moveaxis(dealt, 1, 3).reshape(len(dealt), parts.shape[1], -1)
        return joined[:, :, : self.columns // block]

    def total(self, parts: Array) -> Array:
        """What the parts give, added up for each group."""
        return np.asarray(parts.reshape(-1, self.count, *parts.shape[1:]).sum(axis=1))
