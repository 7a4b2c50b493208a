"""Holds a quantized model to its ops' definitions. LiteRT runs many broken files without a word."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

import numpy as np

from quant.api.report import Refusal
from quant.ir.graph import Model, Op, Tensor
from quant.ir.grid import STORAGE_BITS, code_limits
from quant.ir.options import Weighted
from quant.ops.definition import Filter, IntegerKernel
from quant.ops.registry import definition
from quant.ops.roles import (
    MAX_RESCALE,
    filter_of,
    has_role,
    weight_axis,
)

Fault = tuple[Tensor, str]

_ACTIVATION_TYPES = ("int8", "uint8", "int16")
_REMEDY = "Quantize the float model with fewbits."


def violations(model: Model) -> list[Refusal]:
    return [
        Refusal(op=op.label, tensor=tensor.name, reason=reason, remedy=_REMEDY)
        for op in model.ops()
        for tensor, reason in _faults(op)
    ]


def _faults(op: Op) -> Iterator[Fault]:
    quantized = [tensor for tensor in (*op.operands, *op.outputs) if tensor.grid]
    unsound = [fault for tensor in quantized for fault in _grid_faults(tensor)]
    # Weights pass from a QUANTIZE to a DEQUANTIZE with their scales, which both kernels take.
    if not (has_role(op, "conversion") and len(quantized) == 1):
        live = [t for t in quantized if t.grid and t.grid.per_axis and not t.is_constant]
        unsound += [(tensor, "an activation has a scale per channel") for tensor in live]
    yield from unsound
    if unsound or not quantized:
        return
    if reason := definition(op).unsound(op):
        yield op.output, reason
    rule, filter = definition(op).integer, filter_of(op)
    if rule is None:
        return
    real = [t for t in (*op.operands, *op.outputs) if t.is_float or t.grid]
    if filter and not (rule.shares_grid and op.output.grid):
        yield from _filter_faults(op, filter)
        real = [t for t in real if t is op.input(filter.source) or t in op.outputs]
    types = {tensor.dtype for tensor in real}
    if len(types) > 1 and not rule.mixes_types:
        yield op.output, f"its operands and result mix {' and '.join(sorted(types))}"
    elif "int16" in types and rule.int16_version is None:
        yield op.output, "it has no sound int16 kernel"
    elif types <= set(_ACTIVATION_TYPES):
        yield from _scale_faults(op, rule, real)


def _grid_faults(tensor: Tensor) -> Iterator[Fault]:
    grid = tensor.grid
    assert grid is not None
    low, high = code_limits(grid.dtype)
    if not (np.isfinite(grid.scale).all() and (grid.scale > 0).all()):
        yield tensor, "a scale is not a positive number"
    if grid.zero_point.min() < low or grid.zero_point.max() > high:
        yield tensor, f"a zero point lies outside {grid.dtype}"
    if grid.dtype == "int16" and grid.zero_point.any():
        yield tensor, "int16 needs a zero point of 0"


def _scale_faults(op: Op, rule: IntegerKernel, real: list[Tensor]) -> Iterator[Fault]:
    result = op.output.grid
    steps = [float(t.grid.scale.max()) for t in op.operands if t.grid and t.dtype in STORAGE_BITS]
    if rule.shares_grid and len({tensor.grid.key for tensor in real if tensor.grid}) > 1:
        yield op.output, "its operands and results must have one scale and zero point"
    if has_role(op, "comparison") and max(steps) >= rule.input_steps[1]:
        yield op.input(0), "comparisons are wrong at a scale of 1 or more"
    if result is None or result.dtype == "uint8":
        return
    is_table = rule.any_int8_output and result.dtype == "int8"
    fixed = None if is_table else rule.output_grid(result.dtype)
    if fixed and (abs(result.step / fixed.step - 1) > 1e-3 or result.zero != fixed.zero):
        yield op.output, f"its result needs scale {fixed.step} and zero point {fixed.zero}"
    if rule.rescale and steps:
        ratio = (prod(steps[:2]) if rule.rescale == "product" else max(steps)) / result.step
        if ratio >= MAX_RESCALE:
            yield op.output, f"it rescales by {ratio:.3g}, and kernels take under {MAX_RESCALE:g}"


def _filter_faults(op: Op, filter: Filter) -> Iterator[Fault]:
    source, weights = op.input(filter.source), op.input(filter.index)
    grid = weights.grid
    if grid is None:
        if source.grid:
            yield weights, f"{source.dtype} activations need integer weights"
        return
    if source.dtype == "uint8":  # the first generation of kernels, which take any zero point
        return
    activations = source.dtype if source.grid else "float32"
    live_product = filter.layout == "batched" and weights.dtype == source.dtype
    if STORAGE_BITS[weights.dtype] not in filter.widths(activations) and not live_product:
        yield weights, f"{weights.dtype} weights give wrong results with {activations} activations"
    honours_zero = live_product or (filter.layout == "dense" and activations == "int8")
    if grid.zero_point.any() and (grid.per_axis or not honours_zero):
        yield weights, "the kernel ignores or refuses a zero point on weights"
    if grid.per_axis and not grid.block and grid.axis != weight_axis(op, filter):
        yield weights, "its scales do not lie along the output channels"
    if filter.layout == "batched" and source.grid and grid.per_axis:
        yield weights, "the integer kernel reads only the first of its scales"
    if filter.layout == "depthwise" and not source.grid and grid.scale.size < weights.shape[3]:
        yield weights, "with float activations the kernel needs a scale for each channel"
    bias = op.optional_input(filter.bias)
    if bias is not None and source.grid:
        yield from _bias_faults(op, bias, source, source.grid.step * grid.scale.astype(float))


def _bias_faults(op: Op, bias: Tensor, source: Tensor, scale: np.ndarray) -> Iterator[Fault]:
    declared = op.options_as(Weighted).bias_type == "int32"
    wanted = "int64" if source.dtype == "int16" and not declared else "int32"
    if bias.dtype != wanted:
        yield bias, f"with {source.dtype} activations the bias must be {wanted}"
    elif bias.grid and (
        bias.grid.scale.size not in (1, scale.size)
        or not np.allclose(bias.grid.scale, scale, 1e-2, 0)
    ):
        yield bias, "its scale is not the input's times the weights', and is ignored"
