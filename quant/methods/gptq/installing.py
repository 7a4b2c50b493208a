"""Puts fitted filters into every op that shares them, with their biases and their smoothing."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from quant.ir.edit import clone
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ir.grid import Array, Grid
from quant.ir.options import Arithmetic
from quant.ir.precision import FLOAT32
from quant.ir.weights import Weight
from quant.methods.gptq.fitting import Fitted
from quant.methods.gptq.smoothing import Smoothing
from quant.ops.roles import constant_filter, filter_layout
from quant.passes.neighbours import norm_gains
from quant.plan import Plan, Step
from quant.plan.weights import bias_grid, least_scales

Fits = dict[Hashable, Fitted]


def fit_key(op: Op, step: Step) -> Hashable:
    """Equal for the ops that store one weight in the same way."""
    grid = step.inputs[1] if constant_filter(op) else None
    kind = grid and (grid.dtype, grid.low, grid.high, grid.block, grid.scale.size)
    return kind and (op.input(1).weight, step.precision.is_integer, kind)


def float_step(op: Op) -> Step:
    return Step(FLOAT32, [None] * len(op.inputs), [None] * len(op.outputs))


def install(model: Model, plan: Plan, fits: Fits) -> tuple[Model, Plan]:
    edited, installer, steps = clone(model), Installer(fits), dict[Op, Step]()
    planned = dict(zip(edited.ops(), (plan.steps[op] for op in model.ops()), strict=True))
    for subgraph in edited.subgraphs:
        installer.fold(subgraph, planned, edited)
        found = dict(new for op in subgraph.ops for new in installer.installed(op, planned[op]))
        subgraph.ops = list(found)
        steps |= found
    return edited, replace(plan, steps=steps)


class Installer:
    """Rewrites ops one at a time, by the fits that are known so far."""

    def __init__(self, fits: Fits) -> None:
        self.fits = fits
        self.smoothed: dict[tuple[Tensor, Smoothing], Tensor] = {}
        self.weight_of = cache(_Coded)
        self.constant = cache(_constant)

    def with_forms(self, tensors: Collection[Tensor]) -> set[Tensor]:
        """These tensors, and what has been smoothed from them."""
        return {*tensors, *(new for (old, _), new in self.smoothed.items() if old in tensors)}

    def installed(self, op: Op, step: Step) -> list[tuple[Op, Step]]:
        if (fitted := self.fits.get(fit_key(op, step))) is None:
            return [(op, step)]
        weights, smoothing = replace(op.input(1), weight=self.weight_of(fitted)), fitted.smoothing
        new = replace(op, inputs=[op.input(0), weights, *op.inputs[2:]], origin=op.layer)
        step = replace(step, inputs=[step.inputs[0], fitted.grid, *step.inputs[2:]])
        if filter_layout(op) == "table":
            if smoothing is None:
                return [(new, step)]
            new.outputs = [replace(op.output, name=f"{op.name}/smoothed")]
            return [(new, step), self._apply("MUL", new.output, smoothing, op.output, op)]
        if fitted.shift is not None:
            own = op.optional_input(2)
            values = fitted.shift + (own.values if own else 0)
            bias = Tensor.constant(own.name if own else f"{op.name}/bias", values)
            new.inputs[2:], step.inputs[2:] = [bias], [None]
            if source := step.inputs[0]:
                floor = least_scales(fitted.grid, values, source, step.output)
                scale = np.maximum(fitted.grid.scale, floor).astype(np.float32)
                grid = replace(fitted.grid, scale=scale)
                step.inputs[1:] = grid, bias_grid(source, grid)
        before = self._smoothing(op, smoothing) if smoothing else []
        new.inputs[0] = self.smoothed[op.input(0), smoothing] if smoothing else op.input(0)
        return [*before, (new, step)]

    def _smoothing(self, reader: Op, smoothing: Smoothing) -> list[tuple[Op, Step]]:
        source = value = reader.input(0)
        if (source, smoothing) in self.smoothed:
            return []
        ops = []
        for kind in ("MUL",) if smoothing.centre is None else ("ADD", "MUL"):
            result = replace(source, name=f"{reader.name}/smoothed_{kind.lower()}")
            ops.append(self._apply(kind, value, smoothing, result, reader))
            value = result
        self.smoothed[source, smoothing] = value
        return ops

    def _apply(
        self, kind: str, source: Tensor, smoothing: Smoothing, result: Tensor, owner: Op
    ) -> tuple[Op, Step]:
        operand = replace(self.constant(smoothing, kind), name=f"{result.name}/by")
        op = Op(kind, [source, operand], [result], Arithmetic(), origin=owner.layer)
        return op, float_step(op)

    def fold(self, subgraph: Subgraph, steps: Mapping[Op, Step], model: Model) -> None:
        """Where a norm's gain and offset can do the smoothing, it takes no op."""
        readers = subgraph.consumers()
        for source, gain in norm_gains(model, subgraph).items():
            found = [self.fits.get(fit_key(op, steps[op])) for op in readers[source]]
            smoothings = {fitted and fitted.smoothing for fitted in found}
            if len(smoothings) != 1 or not (smoothing := smoothings.pop()):
                continue
            product, offset = gain.product, gain.offset
            in_float = not any(steps[op].precision.is_integer for op in (product, offset) if op)
            if in_float and (offset or smoothing.centre is None):
                product.inputs[1] = _changed(product.input(1), replace(smoothing, centre=None))
                if offset:
                    offset.inputs[1] = _changed(offset.input(1), smoothing)
                self.smoothed[source, smoothing] = source


def _constant(smoothing: Smoothing, kind: str) -> Tensor:
    centre = smoothing.centre
    return Tensor.constant(
        kind, 1 / smoothing.divisors if kind == "MUL" or centre is None else -centre
    )


def _changed(constant: Tensor, smoothing: Smoothing) -> Tensor:
    return constant.with_values(smoothing.applied(constant.values))


class _Coded(Weight):
    """Holds only the codes, which are a quarter of the real values and all that lowering needs."""

    def __init__(self, fitted: Fitted) -> None:
        super().__init__(fitted.codes)
        self.grid: Grid = fitted.grid
        self.codes = Weight(fitted.codes)

    @property
    def values(self) -> Array:
        return self.grid.decode(self.codes.values)

    def derived(self, key: Hashable, compute: Callable[[Array], Array]) -> Weight:
        on_grid = key == (self.grid.key, self.grid.low, self.grid.high)
        return self.codes if on_grid else super().derived(key, compute)
