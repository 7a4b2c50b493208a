"""The part of a tensor's range that its consumers can tell apart. Codes beyond it are wasted."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from quant.analysis.extremes import Extremes
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ops.roles import RULES, clamp_of, real_operands, real_results, scalar_operand

Range = tuple[float, float]
EVERYTHING: Range = (-math.inf, math.inf)

# Beyond these, the op's result moves by under half a step of int8; int16 needs twice the reach.
_SATURATION: dict[str, Range] = {
    "LOGISTIC": (-6.3, 6.3),
    "TANH": (-3.2, 3.2),
    "ELU": (-7.0, math.inf),
    "GELU": (-4.0, math.inf),
}
_SOFTMAX_REACH = 6.0


def visible_ranges(
    subgraph: Subgraph,
    extremes: Mapping[Tensor, Extremes],
    known: Mapping[Tensor, Range],
    reach: float,
) -> dict[Tensor, Range]:
    """For each tensor, an interval to which it can be clipped with no effect on the outputs.

    `known` has intervals that a rewrite has since hidden.
    """
    visible = dict.fromkeys(subgraph.outputs, EVERYTHING) | dict(known)
    for op in reversed(subgraph.ops):
        results = [visible.get(tensor, EVERYTHING) for tensor in real_results(op)] or [EVERYTHING]
        result = (min(low for low, _ in results), max(high for _, high in results))
        for tensor in real_operands(op):
            if tensor not in known:
                low, high = _seen_through(op, tensor, _unclamped(op, result), extremes, reach)
                old_low, old_high = visible.get(tensor, (low, high))
                visible[tensor] = min(low, old_low), max(high, old_high)
    return visible


def clip_range(span: Range, limits: Range) -> Range:
    return min(max(span[0], limits[0]), limits[1]), max(min(span[1], limits[1]), limits[0])


def _unclamped(op: Op, result: Range) -> Range:
    return clip_range(result, clamp_of(op))


def _seen_through(
    op: Op, tensor: Tensor, result: Range, extremes: Mapping[Tensor, Extremes], reach: float
) -> Range:
    rule = RULES.get(op.kind)
    if op.kind == "FAKE_QUANT":
        grid = op.options
        return float(np.min(grid.low * grid.scale)), float(np.max(grid.high * grid.scale))
    if rule is None:
        return EVERYTHING
    if op.kind in _SATURATION:
        low, high = _SATURATION[op.kind]
        return low * reach, high * reach
    if op.kind == "HARD_SWISH":
        return -3.0, math.inf
    if op.kind == "SOFTMAX":
        return _softmax_floor(op, extremes.get(tensor), reach), math.inf
    if rule.clamp or rule.scale == "move":
        return result
    if (
        op.kind == "MUL"
        and (scaled := scalar_operand(op))
        and scaled[0] is tensor
        and scaled[1] > 0
    ):
        return result[0] / scaled[1], result[1] / scaled[1]
    others = [operand for operand in op.operands if operand is not tensor]
    if op.kind in ("ADD", "SUB") and others and result != EVERYTHING:
        return _before_sum(op, tensor, result, _span(others[0], extremes))
    return EVERYTHING


def _span(tensor: Tensor, extremes: Mapping[Tensor, Extremes]) -> Range:
    if tensor.is_constant and tensor.size:
        return float(tensor.values.min()), float(tensor.values.max())
    return extremes[tensor].range if tensor in extremes else EVERYTHING


def _softmax_floor(op: Op, extremes: Extremes | None, reach: float) -> float:
    """A whole row of logits this far under its peak adds next to nothing to the sum."""
    beta = op.options.beta
    if extremes is None or extremes.weakest_peak is None or beta <= 0:
        return -math.inf
    # The margin on the peak is for rows weaker than any that calibration saw.
    peak = extremes.weakest_peak - 0.1 * (extremes.range[1] - extremes.weakest_peak)
    return float(peak - (_SOFTMAX_REACH * reach + math.log(op.input(0).shape[-1])) / beta)


def _before_sum(op: Op, tensor: Tensor, result: Range, other: Range) -> Range:
    if not math.isfinite(other[1]):
        return EVERYTHING
    if op.kind == "ADD":
        low, high = result[0] - other[1], result[1] - other[0]
    elif tensor is op.inputs[0]:
        low, high = result[0] + other[0], result[1] + other[1]
    else:
        low, high = other[0] - result[1], other[1] - result[0]
    return (low, high) if low <= high else EVERYTHING
