"""Moves a norm's gain and offset into the dense layers that read it.

The gain makes a few channels far larger than the rest (Wei et al., 2022, "Outlier Suppression").
"""

from __future__ import annotations

from quant.ir.edit import prune
from quant.ir.graph import Subgraph, Tensor
from quant.ops.roles import constant_filter, filter_layout


def fold_gains(subgraph: Subgraph, shared: set[Tensor]) -> None:
    producers = subgraph.producers()
    for op in subgraph.ops:
        if filter_layout(op) != "dense" or not constant_filter(op):
            continue
        affine, weights, bias = producers.get(op.input(0)), op.input(1), op.optional_input(2)
        if affine is None or affine.kind != "AFFINE" or weights.trained or weights in shared:
            continue
        unit, gain, offset = affine.operands
        if weights.shape[1:] == gain.shape:
            shift = weights.values @ offset.values + (bias.values if bias else 0)
            scaled = weights.with_values(weights.values * gain.values)
            op.inputs = [unit, scaled, Tensor.constant(f"{op.name}/bias", shift)]
    prune(subgraph)
