"""Rewrites for integer kernels that depend on the ops around the one that changes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from quant.ir.edit import expand
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ops.chain import Chain
from quant.ops.common import if_operands_are, in_int8, is_static_float
from quant.ops.registry import definition
from quant.ops.roles import clamp_of, has_trained_grids, shares_grid
from quant.passes.legalize.context import Context


def open_swish_gates(subgraph: Subgraph, context: Context) -> None:
    """Put a filter before the sigmoid of x * sigmoid(x), where it can undo equalization."""
    if not context.equalizes or has_trained_grids(subgraph):
        return
    readers = subgraph.consumers()

    def rule(op: Op) -> list[Op] | None:
        precision = context.precision(op)
        wanted = in_int8(precision) and precision.gate_filter
        if op.kind != "LOGISTIC" or not is_static_float(op) or not wanted:
            return None
        gates = any(
            user.kind == "MUL" and op.input(0) in user.operands for user in readers[op.output]
        )
        return context.spell(_as_filtered_gate, op) if gates else None

    expand(subgraph, rule)


def _as_filtered_gate(op: Op) -> list[Op]:
    chain = Chain(op.output)
    chain.apply("LOGISTIC", chain.affine("plain", op.input(0), 1, 0))
    return chain.finish()


def divide_by_reciprocals(subgraph: Subgraph, context: Context) -> None:
    """DIV's integer kernel saturates on the smallest quotients.

    This goes through RSQRT, so it takes only divisors that cannot be negative.
    """
    if not any(op.kind == "DIV" for op in subgraph.ops):
        return
    producers, non_negative = subgraph.producers(), non_negative_tensors(subgraph)

    def rule(op: Op) -> list[Op] | None:
        if op.kind != "DIV" or not op.output.is_float or op.input(1) not in non_negative:
            return None
        precision, divisor = context.precision(op), producers[op.input(1)]
        if divisor.kind == "SQRT":
            ops = context.spell(_over_root, replace(op, inputs=[op.input(0), divisor.input(0)]))
        else:
            ops = context.spell(_over_square_of_root, op)
        return ops if ops and precision.is_integer and context.runs(ops, precision) else None

    expand(subgraph, rule)


def _over_root(op: Op, squared: bool = False) -> list[Op]:
    chain = Chain(op.output)
    inverse = chain.apply("RSQRT", op.input(1))
    if squared:
        inverse = chain.apply("MUL", inverse, inverse)
    for new in chain.ops:
        new.output.open_shape = op.input(1).open_shape
    chain.apply("MUL", op.input(0), inverse, activation=op.activation)
    return chain.finish()


_over_square_of_root = partial(_over_root, squared=True)


def non_negative_tensors(subgraph: Subgraph) -> set[Tensor]:
    """The results that cannot be negative, whatever the inputs."""
    found: set[Tensor] = set()

    def known(tensor: Tensor) -> bool:
        if tensor.is_constant:
            return bool(tensor.values.min(initial=0) >= 0)
        return tensor in found or tensor.dtype in ("bool", "uint8")

    for op in subgraph.ops:
        rule = definition(op).non_negative or (if_operands_are if shares_grid(op) else None)
        if clamp_of(op)[0] >= 0 or (rule and rule(op, known)):
            found.update(op.outputs)
    return found
