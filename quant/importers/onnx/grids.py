"""Puts the trained grids of a converted graph where the engine looks for them."""

from __future__ import annotations

import numpy as np

from quant.api.recipe import Recipe
from quant.importers.onnx.codes import Codes, Coding
from quant.importers.trained.matching import attach_weight_grids
from quant.importers.trained.nodes import fill_unused
from quant.ir.edit import sole_consumers
from quant.ir.graph import Source, Subgraph, Tensor
from quant.ir.grid import Array, TrainedGrid, TrainedWeights
from quant.ir.moved_grids import MovedGrids
from quant.ops.roles import only_clamps, weights_of


def attach_grids(source: Source, codes: Codes, recipe: Recipe) -> None:
    moves = MovedGrids(recipe.strict_grids)
    for grid in attach_weight_grids(source.model, codes.weights):
        # A vector is a bias or the like, and is stored far more finely than it was trained.
        if codes.weights[grid].squeeze().ndim > 1:
            moves.add(grid, grid.name, "its values are mixed with others before an op reads them")
    filters = [weights for op in source.model.ops() if (weights := weights_of(op))]
    for grid, (values, coding) in codes.blockwise.items():
        if not _attach_blocks(filters, grid, values, coding):
            moves.add(grid, grid.name, "its blocks do not lie along the inputs of a dense layer")
    markers = [op.trained_grid for op in source.model.ops() if op.trained_grid]
    source.trained_grids = list(dict.fromkeys([*codes.weights, *codes.blockwise, *markers]))
    source.findings += moves.findings.values()


def clamp_before_rounding(subgraph: Subgraph) -> None:
    """Between two markers of one grid, a clamp may as well come first, and there it can be fused.

    PyTorch trains ReLU6 so.
    """
    sole, places = sole_consumers(subgraph), {op: place for place, op in enumerate(subgraph.ops)}
    for first in [op for op in reversed(subgraph.ops) if op.trained_grid]:
        clamp = sole.get(first.output)
        second = sole.get(clamp.output) if clamp and only_clamps(clamp) else None
        if clamp and second and _is_one_grid(first.trained_grid, second.trained_grid):
            subgraph.ops[places[first]], subgraph.ops[places[clamp]] = clamp, first
            first.inputs, clamp.inputs = clamp.inputs, first.inputs
            first.outputs, clamp.outputs = clamp.outputs, first.outputs
            places[first], places[clamp] = places[clamp], places[first]
            sole[clamp.output], sole[first.output] = first, second
            sole.update({clamp.input(0): clamp} if clamp.input(0) in sole else {})


def _is_one_grid(first: TrainedGrid | None, second: TrainedGrid | None) -> bool:
    fields = ("scale", "low", "high", "axis")
    return bool(second) and all(
        np.array_equal(getattr(first, f), getattr(second, f)) for f in fields
    )


def _attach_blocks(filters: list[Tensor], grid: TrainedGrid, values: Array, coding: Coding) -> bool:
    rows, scale = (array if coding.axis else array.T for array in (values, np.abs(coding.scale)))
    found = [
        tensor
        for tensor in filters
        if tensor.shape == rows.shape
        and np.array_equal(tensor.values[0], rows[0])
        and np.array_equal(tensor.values, rows)
    ]
    for tensor in found if rows.ndim == 2 else ():
        tensor.trained = TrainedWeights(grid, fill_unused(scale, scale == 0), 1, coding.block)
    return bool(found) and rows.ndim == 2
