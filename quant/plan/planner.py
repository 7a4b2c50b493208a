"""Fills in the plan, from precisions and ranges."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from math import prod

import numpy as np

from quant.analysis.ranges import Ranges
from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.api.report import Finding
from quant.backends.backend import Backend
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ir.grid import Grid
from quant.ir.moved_grids import MovedGrids
from quant.ir.precision import Precision
from quant.ops.roles import (
    MAX_RESCALE,
    constant_filter,
    has_role,
    integer_kernel,
)
from quant.plan import Plan, Step
from quant.plan.activations import ActivationGrids
from quant.plan.boundaries import carry_integers, links_of, with_linked_spans
from quant.plan.exact import exact_tensors
from quant.plan.outputs import widen_mixed_outputs
from quant.plan.pins import pinned_grids
from quant.plan.precision import in_float
from quant.plan.refine import refine
from quant.plan.trained import unclipped
from quant.plan.weights import FilterGrids, bias_grid, constant_grid

_SAFE_RESCALE = MAX_RESCALE - 8  # leaves room for the scales that fitting tries
NO_RANGE = "no data or trained grid tells its range"


class _NeedsFloat(Exception):
    """An op's kernel cannot take the grids that it would get."""


def make_plan(
    model: Model,
    precisions: Mapping[Op, Precision],
    ranges: Ranges,
    recipe: Recipe,
    target: Backend,
) -> Plan:
    moves = MovedGrids(recipe.strict_grids)
    filters = FilterGrids(recipe.weights, target, moves)
    plan = Plan({}, backend=target)
    precisions = dict(precisions)
    plan.findings += widen_mixed_outputs(model, precisions, ranges, recipe, target)
    entries = {entry.subgraph for entry in model.entries()}
    links, pinned = links_of(model), pinned_grids(model, recipe)
    ranges = with_linked_spans(ranges, links)
    for subgraph in model.subgraphs:
        planner = _Planner(subgraph, precisions, ranges, recipe, filters, pinned)
        plan.steps |= planner.settle()
        if subgraph in entries:
            plan.ends |= planner.ends()
    carry_integers(plan, links, ranges)
    plan.moved = set(moves.findings)
    plan.findings += [*moves.findings.values(), *_float_findings(plan)]
    plan.findings += map(_saturated_bias, dict.fromkeys(filters.saturated_biases))
    return plan


class _Planner:
    def __init__(
        self,
        subgraph: Subgraph,
        precisions: dict[Op, Precision],
        ranges: Ranges,
        recipe: Recipe,
        filters: FilterGrids,
        pinned: Mapping[Tensor, Grid],
    ) -> None:
        self.subgraph = subgraph
        self.precisions = precisions
        self.ranges = ranges
        self.recipe = recipe
        self.filters = filters
        self.pinned = pinned
        self.filter_grids: dict[tuple[Op, Precision], Grid] = {}
        self.coarsened = False

    def settle(self) -> dict[Op, Step]:
        """Plan every op. One that turns float unties its tensors, so then all are planned again."""
        while True:
            narrow = self.recipe.activations.narrow_range
            on_device = self.filters.target.is_device
            self.grids = ActivationGrids(
                self.subgraph,
                self.precisions,
                self.ranges,
                self.filters.moves,
                narrow,
                on_device,
                self.pinned,
            )
            steps = self._steps()
            for _ in self.subgraph.ops:  # a coarser grid changes the ops that share it
                if not self.coarsened or steps is None:
                    break
                steps = self._steps()
            if steps is not None:
                return steps

    def _steps(self) -> dict[Op, Step] | None:
        steps, self.coarsened = {}, False
        for op in self.subgraph.ops:
            try:
                steps[op] = self._step(op, self.precisions[op])
            except _NeedsFloat as reason:
                precision = in_float(op, str(reason), self.filters.target)
                partly_trained = bool(self.grids.trained) and str(reason) == NO_RANGE
                if partly_trained and not any(tensor.trained for tensor in op.operands):
                    precision = replace(precision, weights="float32")
                self.precisions[op] = precision
        return steps if len(steps) == len(self.subgraph.ops) else None

    def _step(self, op: Op, precision: Precision) -> Step:
        step = Step(precision, [None] * len(op.inputs), [None] * len(op.outputs))
        filter = constant_filter(op)
        if op.trained_grid:
            step.outputs = [self.grids.trained[op]]
            return step
        if filter and precision.weights == "integer":
            if (op, precision) not in self.filter_grids:
                self.filter_grids[op, precision] = self.filters.choose(op, filter, precision)
            step.inputs[filter.index] = self.filter_grids[op, precision]
        if not precision.is_integer:
            return step

        rule, dtype = integer_kernel(op), precision.dtype
        step.outputs = [self._grid(t, dtype) if t.is_float else None for t in op.outputs]
        for index, tensor in enumerate(op.inputs):
            if tensor is None or not tensor.is_float:
                continue
            if rule.shares_grid:
                step.inputs[index] = step.outputs[0]
            elif not filter or index == filter.source:
                step.inputs[index] = self._grid(tensor, dtype)
        if op.outputs and op.output in self.grids.wanted:
            refine(op, step, self.filters)
        self._respect_kernel(op, step)
        if filter and not rule.shares_grid:
            source, weights = step.input(filter.source), step.input(filter.index)
            weights = self.filters.fitted_to_kernel(op, filter, weights, source, step.output)
            step.inputs[filter.index] = weights
            if filter.bias is not None and op.optional_input(filter.bias):
                step.inputs[filter.bias] = bias_grid(source, weights)
        return step

    def _grid(self, tensor: Tensor, dtype: str) -> Grid:
        if not tensor.is_constant:
            grid = self.grids.grid(tensor, dtype)
        else:
            span = self.ranges.of(tensor) or (0.0, 0.0)
            grid = constant_grid(tensor, span, dtype) if np.isfinite(span).all() else None
        if grid is None:
            seen = tensor.is_constant or tensor in self.ranges.spans
            raise _NeedsFloat("its values are infinite or not numbers" if seen else NO_RANGE)
        return grid

    def _respect_kernel(self, op: Op, step: Step) -> None:
        rule = integer_kernel(op)
        if has_role(op, "equality"):
            self._round_alike(op, step)
        steps = [float(grid.scale.max()) for grid in step.inputs if grid]
        if not all(rule.input_steps[0] <= size < rule.input_steps[1] for size in steps):
            raise _NeedsFloat("its integer form is wrong at its input's scale")
        if has_role(op, "product"):
            self._shrink_mask(op, step)
            steps = [step.input(0).step, step.input(1).step]
        if rule.rescale:
            least = (prod(steps) if rule.rescale == "product" else max(steps)) / _SAFE_RESCALE
            if step.output.step < least * 0.999:
                if not self.grids.coarsen(op.output, step.precision.dtype, least):
                    raise _NeedsFloat("its input's step is too coarse for its output's grid")
                self.coarsened = True

    def _round_alike(self, op: Op, step: Step) -> None:
        """Equal values stay equal only on one grid."""
        for index, tensor in enumerate(op.operands):
            grid, (low, high) = step.input(1 - index), self.ranges.of(tensor) or (0.0, 0.0)
            inside = grid.range[0] - grid.step / 2 <= low and high <= grid.range[1] + grid.step / 2
            if tensor.is_constant and inside:
                step.inputs[index] = grid
        if step.input(0).key != step.input(1).key:
            raise _NeedsFloat("equal values would round differently on its operands' grids")

    def _shrink_mask(self, op: Op, step: Step) -> None:
        """Times a huge constant, one step of the input saturates. A smaller constant does too."""
        for index, other in ((0, 1), (1, 0)):
            if op.input(index).is_constant and op.input(index).size == 1:
                reach = (step.output.high - step.output.low + 1) * step.output.step
                # The int16 kernel's product overflows if it is scaled up at all.
                reach *= 0.499 if step.output.dtype == "int16" else 1
                grid = step.input(index)
                limit = reach / step.input(other).step / np.abs(grid.range).max()
                if limit < 1:
                    step.inputs[index] = grid.with_step(grid.step * limit)

    def ends(self) -> dict[Tensor, Grid]:
        ends, io, exact = {}, self.recipe.ends, exact_tensors(self.subgraph)
        for tensors, wanted in (
            (self.subgraph.inputs, io.input),
            (self.subgraph.outputs, io.output),
        ):
            for tensor in tensors:
                if tensor.is_float and wanted != "float32" and tensor not in exact:
                    ends[tensor] = self._end_grid(tensor, wanted)
        for output, fed in self.ranges.fed_back.items():
            if output in ends and fed in ends and io.input == io.output:
                ends[fed] = ends[output] = unclipped(ends[output])
        return ends

    def _end_grid(self, tensor: Tensor, wanted: str) -> Grid:
        dtype = "int8" if wanted == "uint8" else wanted
        try:
            grid = self._grid(tensor, dtype)
        except _NeedsFloat as reason:
            raise InputError(
                "data_required",
                f"{tensor.name} cannot be {wanted}: {reason}. "
                "Give calibration data, or set io to float32.",
                "io",
            ) from None
        if tensor in self.subgraph.inputs:
            grid = unclipped(grid)
        return Grid.full(wanted, grid.scale, grid.zero + 128) if wanted == "uint8" else grid


def _float_findings(plan: Plan) -> list[Finding]:
    by_cause: defaultdict[tuple[str, str, str], list[Op]] = defaultdict(list)
    for op, step in plan.steps.items():
        if step.precision.reason:
            by_cause[op.label, step.precision.reason, step.precision.dtype].append(op)
    return [
        Finding(
            code="float_op" if dtype == "float32" else "narrow_op",
            severity="warning",
            tensor=ops[0].name,
            message=f"{label} stays {dtype} because {reason}: {_some(ops)}.",
            remedy="Give calibration data for it."
            if reason == NO_RANGE
            else "It runs between conversions. Replace it in the model if the device needs that.",
        )
        for (label, reason, dtype), ops in by_cause.items()
    ]


def _some(ops: list[Op], most: int = 5) -> str:
    more = f" and {len(ops) - most} more" if len(ops) > most else ""
    return ", ".join(op.name for op in ops[:most]) + more


def _saturated_bias(op: Op) -> Finding:
    return Finding(
        code="saturated_bias",
        severity="warning",
        tensor=op.name,
        message=f"A bias of {op.name} is too large for the accumulator at its weights' scale.",
        remedy="Those channels' weights were given a coarser scale, so that the bias is kept.",
    )
