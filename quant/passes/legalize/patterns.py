"""Rewrites for integer kernels that depend on the ops around the one that changes."""

from __future__ import annotations

from collections.abc import Callable

from quant.ir.edit import expand
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ops.chain import Chain
from quant.ops.common import if_operands_are, is_static_float
from quant.ops.registry import definition
from quant.ops.roles import clamp_of, shares_grid


def open_swish_gates(subgraph: Subgraph) -> None:
    """Put a filter before the sigmoid of x * sigmoid(x), where it can undo equalization."""
    readers = subgraph.consumers()

    def rule(op: Op) -> list[Op] | None:
        if op.kind != "LOGISTIC" or not is_static_float(op):
            return None
        source, chain = op.input(0), Chain(op.output)
        if not any(user.kind == "MUL" and source in user.operands for user in readers[op.output]):
            return None
        chain.add("gate", "LOGISTIC", [chain.affine("plain", source, 1, 0)], source.shape)
        return chain.finish()

    expand(subgraph, rule)


def divide_by_reciprocals(subgraph: Subgraph, runs: Callable[[list[Op]], bool]) -> None:
    """DIV's integer kernel saturates on the smallest quotients.

    This goes through RSQRT, so it takes only divisors that cannot be negative.
    """
    if not any(op.kind == "DIV" for op in subgraph.ops):
        return
    producers, non_negative = subgraph.producers(), non_negative_tensors(subgraph)

    def rule(op: Op) -> list[Op] | None:
        if op.kind != "DIV" or not op.output.is_float or op.input(1) not in non_negative:
            return None
        divisor, chain = op.input(1), Chain(op.output)
        if producers[divisor].kind == "SQRT":
            inverse = chain.apply("RSQRT", producers[divisor].input(0))
        else:
            root = chain.apply("RSQRT", divisor)
            inverse = chain.apply("MUL", root, root)
        for new in chain.ops:
            new.output.open_shape = divisor.open_shape
        chain.apply("MUL", op.input(0), inverse, activation=op.activation)
        return chain.finish() if runs(chain.ops) else None

    expand(subgraph, rule)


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
