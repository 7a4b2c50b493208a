"""The part of a tensor's range that its consumers can tell apart. Codes beyond it are wasted."""

from __future__ import annotations

from collections.abc import Mapping

from quant.analysis.extremes import Extremes
from quant.analysis.ranges import hull
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ir.grid import EVERYTHING, Range, clip_range
from quant.ops.definition import Sight
from quant.ops.registry import definition
from quant.ops.roles import clamp_of, real_operands, real_results, rounds


def visible_ranges(
    subgraph: Subgraph,
    extremes: Mapping[Tensor, Extremes],
    known: Mapping[Tensor, Range],
    reach: float,
) -> dict[Tensor, Range]:
    """For each tensor, an interval to which it can be clipped with no effect on the outputs.

    `known` has intervals that a rewrite has since hidden.
    """

    def span(tensor: Tensor) -> Range:
        if tensor.is_constant and tensor.size:
            return float(tensor.values.min()), float(tensor.values.max())
        return extremes[tensor].range if tensor in extremes else EVERYTHING

    def weakest_peak(tensor: Tensor) -> float | None:
        return extremes[tensor].weakest_peak if tensor in extremes else None

    visible = dict.fromkeys(subgraph.outputs, EVERYTHING) | dict(known)
    for op in reversed(subgraph.ops):
        results = [visible.get(tensor, EVERYTHING) for tensor in real_results(op)] or [EVERYTHING]
        sight = Sight(clip_range(hull(*results), clamp_of(op)), reach, span, weakest_peak)
        for tensor in real_operands(op):
            if tensor not in known:
                seen = _seen_through(op, tensor, sight)
                visible[tensor] = hull(seen, visible.get(tensor, seen))
    return visible


def _seen_through(op: Op, tensor: Tensor, sight: Sight) -> Range:
    if rule := definition(op).visible:
        return rule(op, tensor, sight)
    return EVERYTHING if rounds(op) else sight.result
