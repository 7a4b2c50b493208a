"""Moves factors per channel into the filters beside them.

A norm's gain makes a few channels far larger than the rest (Wei et al., 2022, "Outlier
Suppression"), and each factor that is applied apart costs a rounding.
"""

from __future__ import annotations

from quant.ir.edit import expand, prune, replace_uses, sole_consumers
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ir.grid import along
from quant.ops.chain import Chain
from quant.ops.common import is_static_float
from quant.ops.roles import has_role, real_operands
from quant.passes.recognize.rows import ROW_MOVES, RowFinder, bias_of, with_filter
from quant.passes.reshapes import merge_reshapes


def fold_gains_forward(subgraph: Subgraph, shared: set[Tensor]) -> None:
    """Into the dense layers that read a norm: directly, or once its rows are put in windows."""
    finder, same = RowFinder(subgraph, ROW_MOVES, shared), {}
    for affine in [op for op in subgraph.ops if op.kind == "AFFINE"]:
        (unit, gain, offset), rows = affine.operands, finder.around(affine.output, affine)
        alone = len(rows.writers) == 1 and not any(
            t.is_constant for op in rows.inside for t in real_operands(op)
        )
        whole = alone and all(finder.can_read(op) for _, op in rows.readers)
        for tensor, op in rows.readers:
            if op and finder.can_read(op) and (whole or tensor is affine.output):
                weights = op.input(1).values
                with_filter(op, weights * gain.values, weights @ offset.values + bias_of(op))
                op.inputs[0] = unit if tensor is affine.output else tensor
        if whole:
            same[affine.output] = unit
    replace_uses(subgraph, same)
    prune(subgraph)


def fold_gains_back(subgraph: Subgraph, shared: set[Tensor]) -> None:
    """Into the filter that writes the scaled tensor, as for the layer scale of ConvNeXt."""
    finder, sole = RowFinder(subgraph, (), shared), sole_consumers(subgraph)

    def rule(op: Op) -> list[Op] | None:
        if op.kind not in ("MUL", "AFFINE") or op.activation != "NONE" or not is_static_float(op):
            return None
        source, gain, *offset = sorted(op.operands, key=lambda tensor: tensor.is_constant)
        writer = finder.producers.get(source)
        while writer and writer.output in sole and _keeps_rows(writer):
            writer = finder.producers.get(writer.input(0))
        if not (writer and writer.output in sole and finder.can_write(writer) and gain.is_constant):
            return None
        per_channel = gain.size == 1 or gain.size == gain.shape[-1] == source.shape[-1]
        if source.size != op.output.size or not per_channel:
            return None
        weights, gains = writer.input(1).values, gain.values.ravel()
        bias = bias_of(writer) * gains + (offset[0].values if offset else 0)
        with_filter(writer, weights * along(gains, 0, weights.ndim), bias)
        return Chain(op.output).finish(source)

    expand(subgraph, rule)
    merge_reshapes(subgraph)


def _keeps_rows(op: Op) -> bool:
    return has_role(op, "reshape") and op.input(0).shape[-1:] == op.output.shape[-1:]
