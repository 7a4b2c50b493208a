"""Keeps ranges wide where decisions are made, even if no sample went there.

A few large values cost little squared error when they are clipped, and they are the very ones
that people act on.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from quant.analysis.ranges import Ranges, hull
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ir.grid import Range
from quant.ops.roles import (
    filter_of,
    has_role,
    live_operands,
    only_moves,
    real_operands,
    selects,
    shares_grid,
)

# A sigmoid gives 0.993 here, which is over any threshold in use.
_DECISIVE_LOGIT = 5.0


def keeping_decisions(model: Model, ranges: Ranges, logits: Collection[Tensor]) -> Ranges:
    """`logits` are the outputs to which a user may apply a sigmoid."""
    least: dict[Tensor, Range] = {}
    for entry in model.entries():
        least |= _least_ranges(entry.subgraph, ranges, logits)
    for output, fed in ranges.fed_back.items():
        if output in least and fed in ranges.spans:
            least[output] = least[fed] = hull(least[output], ranges.spans[fed])

    def choose(tensors: list[Tensor], span: Range, levels: int) -> Range:
        assert ranges.choose
        chosen = ranges.choose(tensors, span, levels)
        return hull(chosen, *(least[tensor] for tensor in tensors if tensor in least))

    return replace(ranges, spans={**ranges.spans, **least}, choose=ranges.choose and choose)


def _least_ranges(
    subgraph: Subgraph, ranges: Ranges, logits: Collection[Tensor]
) -> dict[Tensor, Range]:
    """For the tensors from the last layers with weights to the outputs."""
    spans = ranges.spans
    head = set(subgraph.outputs)
    wanted = {tensor: _both_ways(spans[tensor]) for tensor in head & {*logits} & spans.keys()}
    for op in reversed(subgraph.ops):
        live = live_operands(op)
        if head.isdisjoint(op.outputs) or filter_of(op):
            continue
        by_value = len(live) == 1 and live[0].size == op.output.size
        if not (by_value or only_moves(op) or selects(op)):
            continue
        head.update(live)
        for tensor in (tensor for tensor in live if tensor in spans):
            if has_role(op, "sigmoid"):
                wanted[tensor] = _both_ways(spans[tensor])
            elif op.output in wanted and (before := _before(op, tensor, wanted[op.output])):
                wanted[tensor] = before
    return {t: hull(spans[t], wanted.get(t, spans[t])) for t in head if t in spans}


def _both_ways(span: Range) -> Range:
    """As far to the other side of zero as the samples went on one. That costs at most a bit."""
    reach = min(max(-span[0], span[1]), _DECISIVE_LOGIT)
    return -reach, reach


def _before(op: Op, tensor: Tensor, result: Range) -> Range | None:
    """The operand's values that give these results, for an op that moves, shifts or scales."""
    if shares_grid(op):
        return result
    constants = [operand.values for operand in real_operands(op) if operand.is_constant]
    if not has_role(op, "arithmetic") or not constants or not np.all(constants[0]):
        return None
    ends, other = np.array(result)[:, None], constants[0].reshape(-1)
    if has_role(op, "difference"):
        found = ends + other if tensor is op.inputs[0] else other - ends
    else:
        found = ends / other if has_role(op, "product") else ends - other
    return float(found.min()), float(found.max())
