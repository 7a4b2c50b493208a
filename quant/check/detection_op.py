"""Finds the outputs of TFLite's own detection op."""

from __future__ import annotations

from quant.ir.graph import Subgraph
from quant.ops.control import DETECTOR
from quant.ops.roles import has_role


def detector_places(subgraph: Subgraph) -> list[int] | None:
    """Those of the boxes, classes, scores and count among the subgraph's outputs."""
    places = {tensor: place for place, tensor in enumerate(subgraph.outputs)}
    for op in reversed(subgraph.ops):
        if op.custom_code == DETECTOR and sum(t in places for t in op.outputs) == 4:
            return [places[tensor] for tensor in op.outputs]
        live = [tensor for tensor in op.operands if not tensor.is_constant]
        if has_role(op, "reshape", "cast", "arithmetic") and len(live) == 1 and op.output in places:
            places[live[0]] = places[op.output]
    return None
