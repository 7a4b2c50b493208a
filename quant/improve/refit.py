"""Fits each filter and bias, in the order of the graph, to the errors of the layers before it.

The layer's quantized input comes from the real kernels. Its target is the float layer on the
float input.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from quant.check.measure import to_stored
from quant.graph import Op, Subgraph, Tensor
from quant.grid import Array, Grid
from quant.improve.budget import Budget
from quant.improve.rounding import damped, round_with_feedback, scale_choices
from quant.improve.streams import Stream
from quant.improve.tails import Profile
from quant.improve.windows import Window
from quant.lower import Lowering
from quant.parallel import ahead
from quant.plan import Plan, Step
from quant.plan.weights import bias_grid, covering_scale, least_scales
from quant.rules import MAX_RESCALE, constant_filter
from quant.workload import Subset

_MAX_COLUMNS = 4608
_WILD = 16  # times the median squared error


@dataclass(frozen=True)
class _Layer:
    """A filter to fit, and the output positions, over all samples, at which it is looked at."""

    op: Op
    place: int
    positions: Array

    @property
    def groups(self) -> int:
        source, weights = self.op.input(0), self.op.input(1)
        if self.op.kind == "FULLY_CONNECTED":
            return 1
        return source.shape[3] // (1 if self.op.kind == "DEPTHWISE_CONV_2D" else weights.shape[3])

    def matrix(self, weights: Array) -> Array:
        """The filter as [groups, rows, columns]."""
        if self.op.kind == "DEPTHWISE_CONV_2D":
            weights = np.moveaxis(weights, 3, 0)
        return weights.reshape(self.groups, len(weights) // self.groups, -1)

    def filter(self, matrix: Array) -> Array:
        shape = self.op.input(1).shape
        if self.op.kind == "DEPTHWISE_CONV_2D":
            matrix = matrix.reshape(shape[3], -1).T
        return np.ascontiguousarray(matrix.reshape(shape))

    def patches(self, values: Array, grid: Grid | None) -> Array:
        """What the filter reads, as [groups, positions, columns]."""
        if self.op.kind == "FULLY_CONNECTED":
            rows = values.reshape(-1, self.op.input(1).shape[1])[self.positions]
            return (grid.decode(rows) if grid else rows)[None]
        window = Window.of(self.op, values.shape, self.op.output.shape)
        places, outside = window.sources(self.positions)
        taps = values.reshape(-1, values.shape[-1]).take(places, axis=0)
        taps[outside] = grid.zero if grid else 0
        taps = taps.reshape(*places.shape, self.groups, -1).transpose(2, 0, 1, 3)
        patches = np.ascontiguousarray(taps).reshape(self.groups, len(places), -1)
        return grid.decode(patches) if grid else patches


def can_refit(subgraph: Subgraph) -> bool:
    """Whether its ops can run a few at a time: they have no state, calls or changing shapes."""
    plain = all(t.open_shape is None and not t.is_variable for t in subgraph.tensors())
    numeric = all(t.dtype not in ("resource", "variant", "string") for t in subgraph.tensors())
    return plain and numeric and not any(op.called_subgraphs for op in subgraph.ops)


def refit(
    subgraph: Subgraph,
    plan: Plan,
    samples: Subset,
    profiles: Mapping[Tensor, Profile],
    shared: set[Tensor],
    budget: Budget,
    threads: int,
    progress: Callable[[float], None],
) -> None:
    """Replace the subgraph's filters and biases by fitted ones, and their grids in the plan."""
    layers = [
        _Layer(op, place, _positions(op, len(samples), profiles.get(op.output), budget))
        for place, op in enumerate(subgraph.ops)
        if _is_fittable(op, plan.steps[op], shared)
    ]
    if not layers or not subgraph.inputs:
        return
    batch = [
        np.stack(column) for column in zip(*(samples[i] for i in range(len(samples))), strict=True)
    ]
    last_use = {t: place for place, op in enumerate(subgraph.ops) for t in op.operands}
    # The float side runs ahead on another thread, with ops that the fitting does not touch.
    originals = [replace(op, inputs=list(op.inputs)) for op in subgraph.ops]
    floats = Stream(dict(zip(subgraph.inputs, batch, strict=True)))
    targets = ahead(_float_patches(floats, originals, layers, last_use), threads)

    lowering = Lowering(subgraph, plan.ends, {})
    stream = Stream({t: to_stored(x, t) for t, x in zip(lowering.inputs, batch, strict=True)})
    del batch
    lowered = done = 0
    for layer, exact in zip(layers, targets, strict=True):
        for op in subgraph.ops[lowered : layer.place]:
            lowering.add(op, plan.steps[op])
        step = plan.steps[layer.op]
        source = lowering.form(layer.op.input(0), step.inputs[0])
        live = {tensor for tensor, place in last_use.items() if place >= layer.place}
        stream.advance(lowering.ops[done:], lowering.forms_of(live))
        lowered, done = layer.place, len(lowering.ops)
        _fit(layer, step, exact, layer.patches(stream.values[source], source.grid), budget)
        progress(layer.place / len(subgraph.ops))


def _is_fittable(op: Op, step: Step, shared: set[Tensor]) -> bool:
    if op.kind not in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED") or not constant_filter(
        op
    ):
        return False
    grid, weights = step.inputs[1], op.input(1)
    free = not (weights.trained or weights in shared or op.input(0).is_constant)
    single = weights.size == op.output.shape[-1]  # one weight per scale is exact
    # The run-time rounding of a dynamic layer's input hides what fitting 8-bit weights gains.
    free &= step.precision.scheme != "dynamic" or step.precision.weight_bits < 8
    return free and not single and grid is not None and not grid.block


def _positions(op: Op, samples: int, profile: Profile | None, budget: Budget) -> Array:
    """A random choice that favours the positions that matter, such as tokens over padding."""
    each = op.output.size // op.output.shape[-1]
    weights = op.input(1)
    depthwise = op.kind == "DEPTHWISE_CONV_2D"
    columns = weights.size // (weights.shape[3] if depthwise else weights.shape[0])
    count = min(budget.rows(columns, weights.size if depthwise else columns), each * samples)
    random = np.random.default_rng(0)
    shares = profile.effect.profile if profile else None
    if shares is None or len(shares) != each or each == 1:
        return np.sort(random.choice(each * samples, count, replace=False))
    # Evenly spaced draws take a position as often as its share says, give or take one.
    ladder = np.cumsum(np.tile(shares + 0.2 / each, samples))
    draws = (np.arange(count) + random.random(count)) * ladder[-1] / count
    return np.asarray(np.searchsorted(ladder, draws))


def _float_patches(
    stream: Stream, ops: list[Op], layers: list[_Layer], last_use: Mapping[Tensor, int]
) -> Iterator[Array]:
    done = 0
    for layer in layers:
        live = {tensor for tensor, place in last_use.items() if place >= layer.place}
        stream.advance(ops[done : layer.place], live)
        done = layer.place
        yield layer.patches(stream.values[ops[done].input(0)], None)


def _fit(layer: _Layer, step: Step, exact: Array, seen: Array, budget: Budget) -> None:
    op, grid = layer.op, step.input(1)
    weights, bias = layer.matrix(op.input(1).values), op.optional_input(2)
    columns = seen.shape[2]
    missing = (exact - seen) @ weights.mT  # what the float filter loses on the quantized input
    if not np.isfinite(missing).all():
        return
    trust = _trust(missing)
    shares = (trust / trust.sum())[None]
    mean, mean_missing = shares @ seen, shares @ missing
    root = np.sqrt(trust)[:, None]
    fitted = grid.decode(grid.encode(op.input(1).values)) if columns > _MAX_COLUMNS else None
    if fitted is None:
        aim, covariance = _regress(
            weights, (seen - mean) * root, (missing - mean_missing) * root, budget
        )
        grid, fitted = _round(layer, step, aim, covariance, budget)
    shift = mean_missing + mean @ (weights - layer.matrix(fitted)).mT
    values = shift.reshape(-1) + (bias.values if bias else 0)
    name = bias.name if bias else f"{op.name}/bias"
    op.inputs = [op.input(0), replace(op.input(1), data=fitted), Tensor.constant(name, values)]
    source = step.inputs[0]
    if source is not None:
        floor = least_scales(grid, values, source, step.output)
        grid = replace(grid, scale=np.maximum(grid.scale, floor).astype(np.float32))
    step.inputs = [source, grid, source and bias_grid(source, grid)]


def _trust(missing: Array) -> Array:
    """A weight per position. A few wild ones, such as clipped tokens, must not steer the fit."""
    sizes = np.einsum("grc,grc->r", missing, missing)
    return np.asarray(1 / np.maximum(sizes / (_WILD * np.median(sizes) + 1e-30), 1), np.float32)


def _regress(weights: Array, seen: Array, missing: Array, budget: Budget) -> tuple[Array, Array]:
    """The filter that best predicts the float result, trusted as far as unseen rows bear it out."""
    rows, columns = seen.shape[1:]
    split = rows - rows // 4
    first, rest = seen[:, :split], seen[:, split:]
    covariance = first.mT @ first
    if rows >= 16 and columns <= budget.regressed_columns:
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
    layer: _Layer, step: Step, aim: Array, covariance: Array, budget: Budget
) -> tuple[Grid, Array]:
    grid = step.input(1)
    groups, rows, columns = aim.shape
    scale = covering_scale(
        aim.reshape(-1, columns), 0 if grid.per_axis else None, grid.low, grid.high
    )
    count = budget.scale_choices(groups * rows, columns) if grid.per_axis else 0
    fractions = scale_choices(grid.num_bits, count) if count else np.ones(1, np.float32)
    scales = scale[:, None] * fractions
    if step.inputs[0] is not None:
        bias = layer.op.optional_input(2)
        floor = least_scales(grid, bias.values * 1.01 if bias else None, step.input(0), step.output)
        ceiling = (MAX_RESCALE - 1) * step.output.step / step.input(0).step
        scales = np.clip(scales, floor[:, None], ceiling)
    scales = np.broadcast_to(scales.astype(np.float32), (groups * rows, len(fractions)))
    codes, best = round_with_feedback(
        aim, covariance, scales.reshape(groups, rows, -1), grid.low, grid.high, budget.sweeps
    )
    grid = replace(grid, scale=best.reshape(-1)[: grid.scale.size].copy())
    return grid, layer.filter(codes * best[:, :, None])
