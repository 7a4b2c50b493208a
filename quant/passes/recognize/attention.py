"""Finds the softmax of an attention, with the product that follows it."""

from __future__ import annotations

from collections.abc import Callable

from quant.ir.edit import expand, sole_consumers
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ir.options import Attention, BatchMatMul, Softmax
from quant.ops.chain import Chain
from quant.ops.common import is_static_float, scalar_operand
from quant.ops.registry import definition
from quant.ops.roles import has_role, only_moves, real_operands

_MIN_KEYS = 64  # with fewer, an even row still has four steps of SOFTMAX's 1/256 for each


def recognize_attention(subgraph: Subgraph, kept: Callable[[Op], bool]) -> None:
    """The two become one ATTENTION, unless one is to be `kept`."""
    sole, producers = sole_consumers(subgraph), subgraph.producers()

    def rule(op: Op) -> list[Op] | None:
        if op.kind != "BATCH_MATMUL" or op.options_as(BatchMatMul).adj_x or not is_static_float(op):
            return None
        (weights, values), chain = op.operands, Chain(op.output)
        softmax = producers.get(weights)
        while softmax and softmax.output in sole and has_role(softmax, "reshape"):
            softmax = producers.get(softmax.input(0))
        if not softmax or softmax.kind != "SOFTMAX" or softmax.output not in sole or kept(softmax):
            return None
        if (
            values.is_constant
            or values is weights
            or softmax.output.shape[-1:] != weights.shape[-1:]
            or not softmax.output.is_static
        ):
            return None
        scorer = producers.get(softmax.input(0))
        while scorer and (
            has_role(scorer, "reshape") or (scorer.kind == "MUL" and scalar_operand(scorer))
        ):
            scorer = producers.get(max(real_operands(scorer), key=lambda tensor: tensor.size))
        # A mask's huge values are left out of a grid only if a softmax reads them.
        if not scorer or scorer.kind != "BATCH_MATMUL" or weights.shape[-1] < _MIN_KEYS:
            return None
        options = Attention(
            beta=softmax.options_as(Softmax).beta, adj_y=op.options_as(BatchMatMul).adj_y
        )
        scores = chain.shaped(softmax.input(0), *weights.shape)
        chain.add("attended", "ATTENTION", [scores, values], op.output.shape, options)
        return chain.finish() if options.beta > 0 else None

    expand(subgraph, rule)


def drop_empty_masks(subgraph: Subgraph) -> None:
    """Exporters add a mask of zeros where nothing is masked, too large a one to be folded."""
    uniform: dict[Tensor, float] = {}

    def value(tensor: Tensor) -> float | None:
        if tensor.is_constant and tensor.size and tensor.values.min() == tensor.values.max():
            return float(tensor.values.flat[0])
        return uniform.get(tensor)

    def rule(op: Op) -> list[Op] | None:
        if op.kind == "ADD" and op.activation == "NONE" and is_static_float(op):
            for kept, other in (op.operands, op.operands[::-1]):
                if kept.size == op.output.size and not kept.is_constant and value(other) == 0:
                    return Chain(op.output).finish(kept)
        picked = op.input(0) if definition(op).carries == "all" and only_moves(op) else None
        if op.kind in ("SELECT", "SELECT_V2") and (condition := value(op.input(0))) is not None:
            picked = op.input(1 if condition else 2)
        if picked and (found := value(picked)) is not None:
            uniform[op.output] = found
        return None

    expand(subgraph, rule)
