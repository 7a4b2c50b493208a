"""Decides each op's precision from the recipe, the rule table and the target."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from quant.api.errors import InputError
from quant.api.recipe import Override, Recipe
from quant.backends.backend import Backend
from quant.backends.litert.table import LITERT
from quant.ir.graph import Model, Op, Subgraph
from quant.ir.precision import FLOAT32, Precision
from quant.ops.registry import definition, layer_definition
from quant.ops.roles import (
    constant_filter,
    filter_layout,
    filter_of,
    only_clamps,
    real_operands,
    real_results,
    shares_grid,
    table_of,
)
from quant.plan.exact import exact_ops

# In w4a8, a first layer with at most this share of the weights keeps 8 bits.
_SMALL_SHARE = 0.05
_SMALL_TABLE = 4096  # values, under which a conversion costs more than int8 saves


def requested_precisions(model: Model, recipe: Recipe, target: Backend) -> dict[Op, Precision]:
    """What the recipe and the trained grids ask of every op. The scheme must not be `auto`."""
    layers = {op.layer for op in model.ops()}
    overrides = {layer: row for row in recipe.overrides for layer in layers if row.fits(layer)}
    precisions = {}
    for subgraph in model.subgraphs:
        spared = set(_spared_from_4_bits(subgraph)) if recipe.weights.num_bits is None else set()
        wide = {*_beside_wide_grids(subgraph), *_too_coarse_for_their_grids(subgraph, target)}
        for op in subgraph.ops:
            precision = _requested(recipe, overrides.get(op.layer), op in spared)
            precisions[op] = (
                precision.in_int16() if precision.is_integer and op in wide else precision
            )
    return precisions


def choose_precisions(model: Model, recipe: Recipe, target: Backend) -> dict[Op, Precision]:
    """For a legalized model: the nearest to what was asked that each op can have."""
    exact = exact_ops(model)
    return {
        op: in_float(op, exact[op], target)
        if asked.is_integer and op in exact
        else supported(op, asked, target)
        for op, asked in requested_precisions(model, recipe, target).items()
    }


def check_overrides(model: Model, recipe: Recipe) -> None:
    layers = list(dict.fromkeys(op.layer for op in model.ops()))
    for index, override in enumerate(recipe.overrides):
        if not any(map(override.fits, layers)):
            wanted = {"match": override.match, "op": override.op}
            asked = " and ".join(f"{key} '{value}'" for key, value in wanted.items() if value)
            raise InputError(
                "bad_recipe",
                f"Recipe field overrides[{index}]: no op fits {asked}. A pattern must fit the "
                f"whole name of an op's output, such as '{layers[len(layers) // 2][0]}'. "
                f"The op types are {', '.join(sorted({kind for _, kind in layers}))}.",
                f"overrides[{index}]",
            )


def _requested(recipe: Recipe, override: Override | None, spared: bool) -> Precision:
    """An override names its own widths, so the recipe's num_bits only refine the main scheme."""
    if override is not None:
        precision = Precision.of(override.scheme, override.num_bits)
        return replace(precision, gate_filter=override.gate_filter)
    scheme = "w8a8" if recipe.scheme == "w4a8" and spared else recipe.scheme
    return Precision.of(scheme, recipe.weights.num_bits, recipe.activations.num_bits)


def _spared_from_4_bits(subgraph: Subgraph) -> Iterator[Op]:
    """Depthwise filters and a small first layer: few of the bytes, and much of the error."""
    weighted = [op for op in subgraph.ops if constant_filter(op)]
    total = sum(op.input(1).size for op in weighted)
    for op in weighted:
        first_and_small = op is weighted[0] and op.input(1).size <= _SMALL_SHARE * total
        bulk = "bulk weights" in layer_definition(op).roles and not table_of(op)
        if first_and_small or not bulk:
            yield op


def _beside_wide_grids(subgraph: Subgraph) -> Iterator[Op]:
    """Ops that read or write a trained grid of over 8 bits, directly or through data movement."""
    markers = [op for op in subgraph.ops if op.trained_grid and op.trained_grid.num_bits > 8]
    read, written = {op.output for op in markers}, {op.input(0) for op in markers}

    def passes_grid_on(op: Op) -> bool:
        return shares_grid(op) or only_clamps(op)

    for op in subgraph.ops:
        if not op.trained_grid and read.intersection(op.operands):
            read.update(op.outputs if passes_grid_on(op) else ())
            yield op
    for op in reversed(subgraph.ops):
        if not op.trained_grid and written.intersection(op.outputs):
            written.update(op.operands if passes_grid_on(op) else ())
            yield op


def _too_coarse_for_their_grids(subgraph: Subgraph, target: Backend) -> Iterator[Op]:
    """Ops whose int8 kernel would round to a grid of its own on the way to a trained one."""
    markers = {op: float(op.trained_grid.scale.max()) for op in subgraph.ops if op.trained_grid}
    before = {op.output: step for op, step in markers.items()}
    after = {op.input(0): step for op, step in markers.items()}
    for op in subgraph.ops if markers else ():
        step, rule = after.get(op.output) if op.outputs else None, definition(op).integer
        if not (step and rule and rule.int16_version and target.runs(op, "int16")):
            continue
        if rule.scale == "same" and before.get(op.input(0), step) != step:
            yield op
        if rule.output and rule.output[0] > 1.25 * step:
            yield op


def in_float(op: Op, reason: str | None, target: Backend) -> Precision:
    """The precision of an op that cannot be integer. Its weights still shrink where they can."""
    shrinks = constant_filter(op) is not None and target.runs_scheme("weight-only")
    return Precision(weights="integer" if shrinks else "float32", reason=reason)


def supported(op: Op, precision: Precision, target: Backend) -> Precision:
    """The nearest precision for which the op has a sound kernel."""
    if op.trained_grid:
        return Precision.of("w8a16" if op.trained_grid.num_bits > 8 else "w8a8")
    if not real_operands(op) and not real_results(op):
        return FLOAT32
    if (filter := filter_of(op)) and filter.layout != "table" and not op.output.shape:
        return Precision(reason="the converter left its shapes out")
    if not precision.is_integer:
        return _supported_in_float(op, precision)
    if definition(op).integer is None or not real_operands(op):
        return in_float(op, "it has no integer kernel", target)
    if filter_of(op) and not _takes_its_weights(op):
        return in_float(op, "its weights or its bias are computed at run time", target)
    if only_clamps(op):  # lowering writes it as a conversion, or as MAXIMUM and MINIMUM
        return precision
    if precision.dtype == "int8" and target.needs_int16(op):
        return precision.in_int16()
    wide = precision.dtype == "int16"
    if not (LITERT.runs(op, precision.dtype) and target.runs(op, precision.dtype)):
        reason = f"it has no {precision.dtype} kernel on {target.name}"
        # In float, a device would have to hold the op's constants at four times the size.
        costly = target.is_device and any(t.is_constant and t.size > 1 for t in real_operands(op))
        if wide and (costly or not target.runs(op, "float32")) and target.runs(op, "int8"):
            return replace(precision.in_int8(), reason=reason)
        if wide and filter_layout(op) == "table":
            return precision.in_int8()
        return in_float(op, reason, target)
    return precision


def _takes_its_weights(op: Op) -> bool:
    if constant_filter(op) or filter_layout(op) in ("batched", "table"):
        return True
    return filter_layout(op) == "dense" and op.optional_input(2) is None


def _supported_in_float(op: Op, precision: Precision) -> Precision:
    if precision.weights != "integer" or constant_filter(op):
        return precision
    # A table of masks may hold infinities, which no grid does.
    if (table := table_of(op)) and table.size > _SMALL_TABLE and np.isfinite(table.values).all():
        return Precision.of("w8a8")  # picks codes from the table, and converts only those
    return FLOAT32
