"""Fits one filter and its bias, so that on its quantized input it gives the float result."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from quant.analysis.budget import Budget
from quant.ir.graph import Op, Tensor
from quant.ir.grid import Array, Grid
from quant.ir.window import Window
from quant.methods.gptq.rounding import damped, gptq_round, scale_choices
from quant.ops.roles import MAX_RESCALE, filter_layout
from quant.plan import Step
from quant.plan.weights import bias_grid, covering_scale, least_scales

_WILD = 16  # times the median squared error


@dataclass(frozen=True)
class Layer:
    """A filter to fit, and the output positions, over all samples, at which it is looked at."""

    op: Op
    place: int
    positions: Array

    @property
    def layout(self) -> str | None:
        return filter_layout(self.op)

    @property
    def groups(self) -> int:
        source, weights = self.op.input(0), self.op.input(1)
        if self.layout == "dense":
            return 1
        return source.shape[3] // (1 if self.layout == "depthwise" else weights.shape[3])

    def matrix(self, weights: Array) -> Array:
        """The filter as [groups, rows, columns]."""
        if self.layout == "depthwise":
            weights = np.moveaxis(weights, 3, 0)
        return weights.reshape(self.groups, len(weights) // self.groups, -1)

    def filter(self, matrix: Array) -> Array:
        shape = self.op.input(1).shape
        if self.layout == "depthwise":
            matrix = matrix.reshape(shape[3], -1).T
        return np.ascontiguousarray(matrix.reshape(shape))

    def patches(self, values: Array, grid: Grid | None) -> Array:
        """What the filter reads, as [groups, positions, columns]."""
        if self.layout == "dense":
            rows = values.reshape(-1, self.op.input(1).shape[1])[self.positions]
            return (grid.decode(rows) if grid else rows)[None]
        window = Window.of(self.op, values.shape, self.op.output.shape)
        places, outside = window.sources(self.positions)
        taps = values.reshape(-1, values.shape[-1]).take(places, axis=0)
        taps[outside] = grid.zero if grid else 0
        taps = taps.reshape(*places.shape, self.groups, -1).transpose(2, 0, 1, 3)
        patches = np.ascontiguousarray(taps).reshape(self.groups, len(places), -1)
        return grid.decode(patches) if grid else patches


def fit_layer(layer: Layer, step: Step, exact: Array, seen: Array, budget: Budget) -> None:
    """Replace the filter and the bias. `exact` and `seen` are its float and quantized inputs."""
    op = layer.op
    weights, bias = layer.matrix(op.input(1).values), op.optional_input(2)
    missing = (exact - seen) @ weights.mT  # what the float filter loses on the quantized input
    if not np.isfinite(missing).all():
        return
    trust = _trust(missing)
    shares = (trust / trust.sum())[None]
    mean, mean_missing = shares @ seen, shares @ missing
    root = np.sqrt(trust)[:, None]
    centred = (seen - mean) * root
    if (parts := _parts(seen.shape[2], budget)) == 1:
        aim, covariance = _regress(weights, centred, (missing - mean_missing) * root)
    else:
        aim, centred = weights, _split(centred, parts)
        covariance = damped(centred.mT @ centred, seen.shape[1])
    grid, fitted = _round(layer, step, aim, covariance, budget)
    shift = mean_missing + mean @ (weights - layer.matrix(fitted)).mT
    values = shift.reshape(-1) + (bias.values if bias else 0)
    name = bias.name if bias else f"{op.name}/bias"
    op.inputs = [op.input(0), op.input(1).with_values(fitted), Tensor.constant(name, values)]
    source = step.inputs[0]
    if source is not None:
        floor = least_scales(grid, values, source, step.output)
        grid = replace(grid, scale=np.maximum(grid.scale, floor).astype(np.float32))
    step.inputs = [source, grid, source and bias_grid(source, grid)]


def _parts(columns: int, budget: Budget) -> int:
    """Work grows with the cube of the columns, so a wide filter is rounded in separate parts."""
    least = -(-columns // budget.joint_columns)
    return next(parts for parts in range(least, columns + 1) if columns % parts == 0)


def _split(matrix: Array, parts: int) -> Array:
    """Deal the columns out in turn, which keeps a channel's taps together."""
    dealt = np.moveaxis(matrix.reshape(*matrix.shape[:2], -1, parts), 3, 1)
    return np.ascontiguousarray(dealt).reshape(len(matrix) * parts, matrix.shape[1], -1)


def _trust(missing: Array) -> Array:
    """A weight per position. A few wild ones, such as clipped tokens, must not steer the fit."""
    sizes = np.einsum("grc,grc->r", missing, missing)
    return np.asarray(1 / np.maximum(sizes / (_WILD * np.median(sizes) + 1e-30), 1), np.float32)


def _regress(weights: Array, seen: Array, missing: Array) -> tuple[Array, Array]:
    """The filter that best predicts the float result, trusted as far as unseen rows bear it out."""
    rows = seen.shape[1]
    split = rows - rows // 4
    first, rest = seen[:, :split], seen[:, split:]
    covariance = first.mT @ first
    if rows >= 16:
        change = np.linalg.solve(damped(covariance, split // 4), first.mT @ missing[:, :split])
        change = change.astype(np.float32)
        predicted = rest @ change
        # Rows of one sample are alike, so the standard error is taken over runs of rows.
        agreement = np.einsum("grc,grc->r", predicted, missing[:, split:])
        runs = np.array([run.sum() for run in np.array_split(agreement, min(8, len(agreement)))])
        assured, size = runs.sum() - runs.std() * len(runs) ** 0.5, np.vdot(predicted, predicted)
        if assured > 0 and size > 0:
            weights = weights + np.float32(min(assured / size, 1.5)) * change.mT
    covariance += rest.mT @ rest
    return weights, damped(covariance, rows)


def _round(
    layer: Layer, step: Step, aim: Array, covariance: Array, budget: Budget
) -> tuple[Grid, Array]:
    grid = step.input(1)
    groups, rows, columns = aim.shape
    scale = covering_scale(
        aim.reshape(-1, columns), 0 if grid.per_axis else None, grid.low, grid.high
    )
    parts = len(covariance) // groups
    choices = budget.scale_choices(groups * rows, columns) if parts == 1 else 1
    count = choices if grid.per_axis else 0
    fractions = scale_choices(grid.num_bits, count) if count else np.ones(1, np.float32)
    scales = scale[:, None] * fractions
    if step.inputs[0] is not None:
        bias = layer.op.optional_input(2)
        floor = least_scales(grid, bias.values * 1.01 if bias else None, step.input(0), step.output)
        ceiling = (MAX_RESCALE - 1) * step.output.step / step.input(0).step
        scales = np.clip(scales, floor[:, None], ceiling)
    scales = np.broadcast_to(scales.astype(np.float32), (groups * rows, len(fractions)))
    scales = np.repeat(scales.reshape(groups, rows, -1), parts, axis=0)
    codes, best = gptq_round(
        _split(aim, parts), covariance, scales, grid.low, grid.high, budget.sweeps
    )
    codes, best = np.moveaxis(codes.reshape(groups, parts, rows, -1), 1, 3), best[::parts]
    grid = replace(grid, scale=best.reshape(-1)[: grid.scale.size].copy())
    return grid, layer.filter(codes.reshape(aim.shape) * best[:, :, None])
