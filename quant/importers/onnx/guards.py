"""Simplifies the guards that exporters put after an attention's softmax.

They turn a row that is wholly masked, which would be NaN, into zeros. As written they test and
select every attention weight, and integer kernels have neither NaN nor infinity.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from quant.importers.onnx.builder import Builder
from quant.ir.edit import expand, prune, sole_consumers
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ops.roles import filter_of, real_operands

_LOWEST = np.finfo(np.float32).min


def simplify_softmax_guards(subgraph: Subgraph) -> None:
    producers, sole = subgraph.producers(), sole_consumers(subgraph)
    masks: dict[Op, Tensor] = {}  # for each mask, 1 in the rows that it leaves something of
    late: dict[Op, Tensor] = {}  # a product with V has fewer values to clear than the weights have

    def rule(op: Op) -> list[Op] | None:
        g = Builder([], op.name)
        if op in late:
            product = g.append(
                replace(op, outputs=[g.tensor("product", op.output.shape, "float32")])
            )
            g.mul(product[0], late[op])
        elif softmax := _guarded(op, producers):
            mask = _mask(softmax, producers)
            if mask is None and not _has_no_empty_row(softmax.input(0), producers):
                return None
            if mask and mask not in masks:
                masks[mask] = _rows_left(g, mask)
            reader = sole.get(op.output)
            is_product = (
                reader and reader.kind == "BATCH_MATMUL" and reader.input(1) is not op.output
            )
            if mask and not is_product:
                g.mul(softmax.output, masks[mask])
            else:
                late.update({reader: masks[mask]} if mask and reader else {})
                g.op("RESHAPE", [softmax.output, op.output.shape], op.output.shape)
        return [*g.ops[:-1], replace(g.ops[-1], outputs=op.outputs)] if g.ops else None

    expand(subgraph, rule)
    _add_finite_masks(subgraph, masks)


def _add_finite_masks(subgraph: Subgraph, masks: Iterable[Op]) -> None:
    """With these a row that is wholly masked is even, not NaN. Other readers keep their -inf."""
    finite, readers = {}, subgraph.consumers()
    for mask in masks:
        sides = [t.with_values(np.maximum(t.values, _LOWEST)) for t in mask.operands[1:]]
        sums = [op for op in readers[mask.output] if op.kind == "ADD"]
        result = replace(mask.output, name=f"{mask.name}/finite")
        finite[mask] = replace(
            mask, inputs=[mask.input(0), *sides], outputs=[result], origin=mask.layer
        )
        for op in sums:
            op.inputs = [result if tensor is mask.output else tensor for tensor in op.inputs]
    subgraph.ops = [new for op in subgraph.ops for new in (op, finite.get(op)) if new]
    prune(subgraph)


def _guarded(op: Op, producers: dict[Tensor, Op]) -> Op | None:
    """The softmax of a select that is PyTorch's guard, or that of ONNX's Attention."""
    if op.kind != "SELECT_V2" or not op.input(1).is_constant or op.input(1).values.any():
        return None
    test, softmax = producers.get(op.input(0)), producers.get(op.input(2))
    if (
        not test
        or not softmax
        or softmax.kind != "SOFTMAX"
        or softmax.output.shape != op.output.shape
    ):
        return None
    if test.kind == "NOT_EQUAL" and test.inputs == [softmax.output] * 2:
        return softmax
    peak, mask = producers.get(test.input(0)), _mask(softmax, producers)
    if test.kind != "EQUAL" or not peak or not mask or not test.input(1).is_constant:
        return None
    by_rows = peak.output.shape == (*mask.output.shape[:-1], 1)
    tests_mask = peak.kind == "REDUCE_MAX" and peak.input(0) is mask.output and by_rows
    return softmax if tests_mask and np.isneginf(test.input(1).values).all() else None


def _mask(softmax: Op, producers: dict[Tensor, Op]) -> Op | None:
    """The select between constants, one infinite, that is added to finite scores."""
    total = producers.get(softmax.input(0))
    if not total or total.kind != "ADD":
        return None
    for scores, bias in (total.operands, total.operands[::-1]):
        mask = producers.get(bias)
        if mask and mask.kind == "SELECT_V2" and all(t.is_constant for t in mask.operands[1:]):
            is_infinite = any(np.isneginf(tensor.values).any() for tensor in mask.operands[1:])
            return mask if is_infinite and bias.shape and _is_finite(scores, producers) else None
    return None


def _rows_left(g: Builder, mask: Op) -> Tensor:
    sides = (g.constant(np.isfinite(tensor.values)) for tensor in mask.operands[1:])
    return g.reduce("REDUCE_MAX", g.select(mask.input(0), *sides), [len(mask.output.shape) - 1])


def _has_no_empty_row(logits: Tensor, producers: dict[Tensor, Op]) -> bool:
    total = producers.get(logits)
    if total and total.kind == "ADD" and total.input(1).is_constant:  # as a causal mask is
        has_rows = np.isfinite(np.atleast_1d(total.input(1).values)).any(axis=-1).all()
        return bool(has_rows) and _is_finite(total.input(0), producers)
    return _is_finite(logits, producers)


def _is_finite(tensor: Tensor, producers: dict[Tensor, Op]) -> bool:
    """Whether it is made of layers' results and finite constants. An input may be a mask."""
    pending, seen = [tensor], {tensor}
    for each in pending:
        op = producers.get(each)
        if op is None and not (each.is_constant and np.isfinite(each.values).all()):
            return False
        if op and (op.callees or op.kind == "LOG"):
            return False
        fresh = [t for t in real_operands(op) if t not in seen] if op and not filter_of(op) else []
        pending += fresh
        seen.update(fresh)
    return True
