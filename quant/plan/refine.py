"""Stores the operands of an op between trained grids in finer steps, with their values unchanged.

A kernel holds its bias in whole steps of the accumulator, input step times weight step, and the
builtin kernels round once more at that size. With few bits this is a large part of an output
step, or several. Codes times a whole number, on a scale divided by it, make the step smaller.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quant.ir.graph import Op
from quant.ir.grid import STORAGE_BITS, Array, Grid, code_limits
from quant.ops.definition import Filter
from quant.ops.roles import constant_filter, has_role, integer_kernel, scale_rule
from quant.plan import Step
from quant.plan.trained import centred_grid
from quant.plan.weights import FilterGrids, least_scales

# Shares of an op's outputs that are expected to be a step away from the source's. Past the first,
# operands fill their types. Past the second a small filter is unpacked, past the third any.
_WORTH_A_CONVERSION = 0.005
_WORTH_UNPACKING = 0.009
_WORTH_BYTES = 0.25
_FEW_WEIGHTS = 8192
_MAX_MULTIPLE = 127  # XNNPACK takes no QUANTIZE with a larger factor


def refine(op: Op, step: Step, filters: FilterGrids) -> None:
    """For an integer op whose result is bound for a trained grid."""
    if (filter := constant_filter(op)) and op.input(filter.index).trained:
        if filter.layout != "table":
            _refine_filter(op, filter, step, filters)
    elif op.kind == "MEAN" and (sums := _grid_of_sums(op, step)):
        step.outputs = [sums]
    elif _rounds_coarsely(op, step):
        limit = _MAX_MULTIPLE if step.precision.dtype == "int8" else 2**15
        step.inputs = [grid and _finer_activation(grid, limit) for grid in step.inputs]
        if scale_rule(op) == "same":
            step.outputs = step.inputs[:1]


def _rounds_coarsely(op: Op, step: Step) -> bool:
    if step.precision.dtype == "int16":
        return has_role(op, "sum", "product") or scale_rule(op) == "same"
    # Kernels refuse an input whose step is a few hundred times the output's.
    coarsest = max((grid.step for grid in step.inputs if grid), default=0)
    return bool(integer_kernel(op).rescale) and coarsest > 32 * step.output.step


def _grid_of_sums(op: Op, step: Step) -> Grid | None:
    """The int16 grid on which a mean needs no rounding, if it covers the trained one."""
    sums = Grid.full("int16", step.input(0).step * op.output.size / op.input(0).size)
    reaches = sums.range[1] >= np.abs(step.output.range).max()
    return sums if step.precision.dtype == "int16" and reaches else None


def _refine_filter(op: Op, filter: Filter, step: Step, filters: FilterGrids) -> None:
    tensor = op.optional_input(filter.bias)
    bias = tensor.values if tensor else None

    def room() -> int:
        """How much finer the accumulator's step can get before the bias overflows."""
        weights = step.input(filter.index)
        least = least_scales(weights, bias, step.input(filter.source), step.output)
        return int(min(_MAX_MULTIPLE, (weights.scale / least).min()))

    def missed(rounds_twice: bool) -> float:
        unit = step.input(filter.source).step * step.input(filter.index).scale.astype(np.float64)
        return _missed_share(unit, bias, rounds_twice) / step.output.step

    if missed(True) > _WORTH_A_CONVERSION:
        step.inputs[filter.source] = _finer_activation(step.input(filter.source), room())
    trained, limit = step.input(filter.index), room()
    if missed(True) > _WORTH_A_CONVERSION:
        step.inputs[filter.index] = _finer_weights(trained, trained.dtype, limit)
    is_small = op.input(filter.index).size <= _FEW_WEIGHTS
    for dtype, if_small in (("int4", _WORTH_A_CONVERSION), ("int8", _WORTH_UNPACKING)):
        tolerated = if_small if is_small else _WORTH_BYTES
        wider = STORAGE_BITS[dtype] > STORAGE_BITS[trained.dtype]
        runs = filters.storage(op, filter, step.precision, *code_limits(dtype)) == dtype
        # XNNPACK, which rounds once, takes no packed convolution.
        if wider and runs and missed(filter.layout != "dense") > tolerated:
            step.inputs[filter.index] = _finer_weights(trained, dtype, limit)


def _missed_share(unit: Array, bias: Array | None, rounds_twice: bool) -> float:
    """The mean error of the accumulator, whose step is `unit`, as a real value."""
    lost = 0.0 if bias is None else np.abs(bias - np.rint(bias / unit) * unit).mean()
    return float(lost + rounds_twice * unit.mean() / 2)


def _multiple(low: int, high: int, dtype: str, limit: int) -> int:
    lowest, highest = code_limits(dtype)
    return max(1, min(limit, lowest // min(low, -1), highest // max(high, 1)))


def _finer_weights(grid: Grid, dtype: str, limit: int) -> Grid:
    # Optimized int8 kernels count on -128 never being a weight.
    high = max(-grid.low, grid.high) if dtype == "int8" else grid.high
    times = _multiple(grid.low, high, dtype, limit)
    scale = grid.scale / np.float32(times)
    return replace(grid, dtype=dtype, scale=scale, low=grid.low * times, high=grid.high * times)


def _finer_activation(grid: Grid, limit: int) -> Grid:
    low, high = grid.low - grid.zero, grid.high - grid.zero
    if grid.dtype == "int8":
        times = min(limit, 255 // max(high - low, 1))
    else:
        times = _multiple(low, high, grid.dtype, limit)
    if times < 2:
        return grid
    return centred_grid(grid.dtype, grid.step / times, low * times, high * times)
