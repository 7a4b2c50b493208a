"""Turns trained grids into grids that a kernel can hold."""

from __future__ import annotations

import numpy as np

from quant.ir.graph import Model
from quant.ir.grid import Grid, TrainedGrid, code_limits
from quant.ir.moved_grids import MovedGrids


def is_trained(model: Model) -> bool:
    """Whether any activation or weight has a trained grid."""
    return any(op.trained_grid for op in model.ops()) or any(t.trained for t in model.tensors())


def centred_grid(dtype: str, step: float, low: int, high: int) -> Grid:
    """The activation grid with the values step * low to step * high.

    In int8 the top value gets the top code, so that saturation makes the upper clip. int16 has
    no zero point.
    """
    zero = 127 - high if dtype == "int8" else 0
    scale = np.array([step], np.float32)
    return Grid(dtype, scale, np.array([zero]), low + zero, high + zero)


def in_type(grid: Grid, dtype: str) -> Grid | None:
    """The same values in another type, if they fit."""
    low, high = grid.low - grid.zero, grid.high - grid.zero
    if grid.dtype == dtype:
        return grid
    return None if high - low > 255 else centred_grid(dtype, grid.step, low, high)


def unclipped(grid: Grid) -> Grid:
    """The grid for an op's result on its way to a narrower one: saturation is the lower clip."""
    zero = grid.zero - (grid.low + 128) if grid.dtype == "int8" else 0
    return Grid.full(grid.dtype, grid.scale, zero)


def trained_activation_grid(node: TrainedGrid, tensor: str, moves: MovedGrids) -> Grid:
    dtype = "int8" if node.num_bits <= 8 else "int16"
    lowest, highest = code_limits(dtype)
    step, low, high = float(node.scale.max()), int(node.low.min()), int(node.high.max())
    if any(np.ptp(values) for values in (node.scale, node.low, node.high)):
        moves.add(node, tensor, "kernels take one scale for an activation, not one per channel")
    elif dtype == "int16" and (low < lowest or high > highest):
        moves.add(node, tensor, "int16 has no zero point, so its codes do not fit")
    else:
        return centred_grid(dtype, step if step > 0 else 1.0, low, high)
    span = node.range
    if dtype == "int8":
        return covering_grid(dtype, span)
    step = max(-span[0], span[1]) / highest  # the codes past the range's nearer end stay clipped
    return centred_grid(dtype, step, round(span[0] / step), round(span[1] / step))


def covering_grid(
    dtype: str,
    span: tuple[float, float],
    bits: int | None = None,
    *,
    narrow: bool = False,
    symmetric: bool = False,
) -> Grid:
    """The finest activation grid of so many bits that holds zero and, to half a step, the span."""
    bits = bits or (8 if dtype == "int8" else 16)
    low, high = min(span[0], 0.0), max(span[1], 0.0)
    if high - low < 1e-30:  # a tensor that was always zero; a tiny step would wreck its readers
        low, high = -1.0, 1.0
    levels = 2**bits - 1 - narrow
    if symmetric or (dtype == "int16" and bits == 16):
        top = 2 ** (bits - 1) - 1
        return centred_grid(dtype, max(-low, high) / top, -top - (not narrow), top)
    step = (high - low) / levels
    below = round(-low / step)
    return centred_grid(dtype, step, -below, levels - below)
