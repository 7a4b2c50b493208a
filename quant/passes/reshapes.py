"""Drops the reshapes that change nothing, or that another undoes."""

from __future__ import annotations

from quant.ir.edit import prune, replace_uses
from quant.ir.graph import Subgraph, Tensor


def merge_reshapes(subgraph: Subgraph) -> None:
    """On a device each of them is a copy."""
    origins: dict[Tensor, Tensor] = {}
    same: dict[Tensor, Tensor] = {}
    for op in subgraph.ops:
        if op.kind == "RESHAPE" and not op.output.open_shape:
            op.inputs[0] = origins[op.output] = origins.get(op.input(0), op.input(0))
            if op.input(0).shape == op.output.shape and op.output not in subgraph.outputs:
                same[op.output] = op.input(0)
    replace_uses(subgraph, same)
    prune(subgraph)
