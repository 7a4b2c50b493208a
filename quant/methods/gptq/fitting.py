"""Fits a layer's filters and biases, so that on its quantized input it gives the float result."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from quant.ir.graph import Op
from quant.ir.grid import Array, Grid
from quant.methods.gptq.effort import Effort
from quant.methods.gptq.hessian import Moments, Rows, regress
from quant.methods.gptq.layers import Layer, Parts
from quant.methods.gptq.rounding import Factor, ScaleChoices, gptq, scale_fractions
from quant.methods.gptq.smoothing import Smoothing, can_smooth, choose_smoothing
from quant.ops.roles import MAX_RESCALE
from quant.plan import Step
from quant.plan.weights import block_scales, covering_scale, least_scales
from quant.system.pages import release_pages
from quant.system.parallel import ordered_map

_CHUNK_ROWS, _CHUNK_VALUES = 2048, 3 << 20  # added to the Hessian at a time: whichever is more
_SLAB_WIDTH = 12_288  # rows times choices that are rounded at a time, to stay in the cache
_TABLE_ROWS = 1024


@dataclass(frozen=True, eq=False)
class Fitted:
    """A filter's codes on their grid, and what its op needs besides."""

    codes: Array
    grid: Grid
    shift: Array | None = None  # to add to the bias
    smoothing: Smoothing | None = None


@dataclass(frozen=True)
class Inputs:
    """A layer's input in the float model and in the quantized one, and its skip's error."""

    exact: Array
    seen: Array
    lost: Array | None = None


def fit_layer(
    layer: Layer, steps: list[Step], inputs: Inputs, effort: Effort, threads: int
) -> list[Fitted] | None:
    """One for each op, or None if the input has values that are not finite."""
    fit = _Fit(layer, steps, inputs, effort, threads)
    return fit.filters() if fit.measure() else None


def fit_table(table: Array, grid: Grid, effort: Effort, threads: int) -> Fitted:
    """Nothing multiplies a table's rows, so all that is left is the search for scales."""
    rows, columns = table.shape
    block = grid.block or columns
    fractions = scale_fractions(grid.num_bits, effort.block_choices, block)[:, None, None]

    def slab(start: int) -> tuple[Array, Array]:
        values = table[start : start + _TABLE_ROWS].reshape(-1, block)
        tried = covering_scale(values, 0, grid.low, grid.high)[:, None] * fractions
        tried = block_scales(tried) if grid.block else tried
        misses = (values - np.rint(values / s).clip(grid.low, grid.high) * s for s in tried)
        best = np.argmin([np.einsum("rc,rc->r", miss, miss) for miss in misses], axis=0)
        scales = tried[best, np.arange(len(best))]
        return np.rint(values / scales).clip(grid.low, grid.high).astype(np.int8), scales

    codes, scales = zip(*ordered_map(slab, range(0, rows, _TABLE_ROWS), threads), strict=True)
    release_pages(table.size)
    scale = np.concatenate(scales).reshape(grid.scale.shape).astype(np.float32)
    return Fitted(np.concatenate(codes).reshape(table.shape), replace(grid, scale=scale))


class _Fit:
    def __init__(
        self, layer: Layer, steps: list[Step], inputs: Inputs, effort: Effort, threads: int
    ) -> None:
        self.layer, self.steps, self.inputs = layer, steps, inputs
        self.effort, self.threads = effort, threads
        self.matrices = [layer.matrix(op) for op in layer.ops]
        _, rows, columns = inputs.seen.shape
        self.block = max(step.input(1).block for step in steps)
        self.parts = Parts(columns, effort.parts(columns, rows), self.block or 1)
        # Errors are taken after the filter or before it, wherever they are fewer.
        narrow = len(steps) == 1 and 2 * self.matrices[0].shape[1] * self.parts.count <= columns
        self.projects = narrow or inputs.lost is not None
        energy = sum(np.einsum("grc,grc->gc", m, m) for m in self.matrices)
        self.norms = self.parts.split(np.sqrt(energy)[:, None]) + np.float32(1e-20)

    def _rows(self, picked: slice) -> Rows:
        exact, seen, lost = self.inputs.exact, self.inputs.seen[:, picked], self.inputs.lost
        errors = self.parts.split(exact[:, picked] - seen)
        if self.projects:
            errors = errors @ self.parts.split(self.matrices[0]).mT
        else:
            errors *= self.norms
        if lost is not None:
            errors += lost[:, picked] / self.parts.count
        return Rows.of(self.parts.split(seen), errors)

    def measure(self) -> bool:
        groups, count, columns = self.inputs.seen.shape
        most = max(_CHUNK_ROWS, _CHUNK_VALUES // (groups * columns))
        split = count - min(count // 4, most)
        edges = np.linspace(0, split, -(-split // most) + 1, dtype=int)
        chunks = map(slice, edges[:-1], edges[1:])
        with np.errstate(all="ignore"):
            found = ordered_map(lambda c: Moments.of(self._rows(c)), chunks, self.threads)
            moments = reduce(Moments.add, found)
            unseen = self._rows(slice(min(split, count - 1), count))
        if not all(
            np.isfinite(a).all() for a in (moments.covariance, moments.cross, unseen.errors)
        ):
            return False
        # A float layer with no bias gets one only if its input is mostly a constant.
        self.centred = (
            not self.layer.is_dense
            or self.steps[0].precision.is_integer
            or any(op.optional_input(2) for op in self.layer.ops)
            or moments.is_mostly_constant
        )
        # A table has to stay near its values, whatever would suit the product.
        self.change = None if self.layer.looked_up else regress(moments, unseen, self.centred)
        self.moments, self.sampled = moments.add(Moments.of(unseen)), unseen
        return True

    def filters(self) -> list[Fitted]:
        hessian = self.moments.hessian(self.centred)
        if self.layer.looked_up:
            # A relative error in a token's row costs about as much as that error in a logit.
            places = np.arange(hessian.shape[1])
            hessian[:, places, places] += self.matrices[0].shape[1] / np.square(self.norms).sum()
        factor = Factor.of(hessian, self.block)
        del hessian
        smoothing = None
        if can_smooth(self.layer, self.steps):
            filters = list(zip(self.matrices, self.steps, strict=True))
            smoothing = choose_smoothing(
                filters, self.moments, self.sampled, factor, self.parts, self.layer.has_gain
            )
        if smoothing:
            factor = factor.divided(
                self.parts.split(smoothing.divisors[None, None])[:, 0].clip(1e-9)
            )
        triples = zip(self.layer.ops, self.steps, self.matrices, strict=True)
        return [self._filter(*triple, factor, smoothing) for triple in triples]

    def _filter(
        self, op: Op, step: Step, matrix: Array, factor: Factor, smoothing: Smoothing | None
    ) -> Fitted:
        grid, parts, (groups, rows, columns) = step.input(1), self.parts, matrix.shape
        factor = replace(factor, block=grid.block or len(factor.order))
        count = self.effort.scale_choices(grid, groups * rows, columns, step.precision)
        height = max(_SLAB_WIDTH // count, 1) if grid.per_axis else rows
        height = -(-rows // -(-rows // height))
        codes = np.empty(matrix.shape, np.int8)
        mean = read = parts.join(self.moments.mean)
        if smoothing:
            read = smoothing.applied(mean)

        def slab(start: int) -> tuple[Array, Array]:
            picked = slice(start, start + height)
            weights = matrix[:, picked]
            aim, missing = self._aim(weights, picked)
            aim = aim * smoothing.divisors if smoothing else aim
            choices = (
                _in_blocks(grid, count)
                if grid.block
                else _in_rows(op, step, aim, picked, count, parts)
            )
            limits, tied = (grid.low, grid.high), 1 if grid.block else parts.count
            found, scales = gptq(
                parts.split(aim), factor, choices, limits, tied, self.effort.sweeps
            )
            codes[:, picked] = found = parts.join(found)
            scales = parts.join(scales, grid.block) if grid.block else scales[:: parts.count]
            fitted = found * np.repeat(scales, columns // scales.shape[2], axis=2)
            return scales, (missing + mean @ weights.mT - read @ fitted.mT).mT

        slabs = zip(*ordered_map(slab, range(0, rows, height), self.threads), strict=True)
        scales, shift = (np.concatenate(pieces, axis=1).ravel() for pieces in slabs)
        release_pages(matrix.size)
        grid = replace(grid, scale=scales[: grid.scale.size].reshape(grid.scale.shape))
        return Fitted(
            self.layer.filter(op, codes), grid, shift if self.centred else None, smoothing
        )

    def _aim(self, weights: Array, picked: slice) -> tuple[Array, Array]:
        """The rows that best give the float result, and the mean of what the float ones miss."""
        parts, change, missing = self.parts, self.change, self.moments.mean_error
        if self.projects:
            change, missing = (
                change if change is None else change[..., picked],
                missing[..., picked],
            )
        else:
            back = (parts.split(weights) / self.norms).mT
            change, missing = change if change is None else change @ back, missing @ back
        return weights if change is None else weights + parts.join(change.mT), parts.total(missing)


def _in_blocks(grid: Grid, count: int) -> ScaleChoices:
    """A block's scales are chosen when its turn comes, for what the errors so far ask of it."""
    fractions = scale_fractions(grid.num_bits, count, grid.block)[:, None]

    def choices(aims: Array) -> Array:
        covering = np.maximum(aims.max(axis=1) / grid.high, aims.min(axis=1) / grid.low)
        return block_scales(covering[:, None] * fractions)

    return choices


def _in_rows(
    op: Op, step: Step, aim: Array, picked: slice, count: int, parts: Parts
) -> ScaleChoices:
    """A scale for each row or one for all, within what an integer kernel can take."""
    grid, (groups, rows, columns) = step.input(1), aim.shape
    axis = 0 if grid.per_axis else None
    covering = covering_scale(aim.reshape(-1, columns), axis, grid.low, grid.high)
    fractions = scale_fractions(grid.num_bits, count, 1 << 30) if grid.per_axis else np.ones(1)
    scales = np.broadcast_to(covering, groups * rows).reshape(groups, 1, rows) * fractions[:, None]
    if step.inputs[0] is not None:
        bias = op.optional_input(2)
        floor = least_scales(grid, bias.values * 1.01 if bias else None, step.input(0), step.output)
        floor = floor.reshape(groups, 1, -1)[..., picked] if floor.size > 1 else floor
        scales = np.clip(scales, floor, (MAX_RESCALE - 1) * step.output.step / step.input(0).step)
    tried = np.repeat(scales.astype(np.float32), parts.count, axis=0)
    return lambda aims: tried
