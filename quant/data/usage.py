"""What a graph does with an input, and so which values make sense there."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ops.arithmetic import is_square
from quant.ops.definition import Domain
from quant.ops.registry import definition
from quant.ops.roles import has_role

_MAX_STEPS = 6


@dataclass
class Usage:
    table: int | None = None  # the rows of the smallest table that its values seem to index
    strict_table: int | None = None  # the same, where any value beyond it stops the interpreter
    positive: bool = False
    added: bool = False  # it is summed with something as it is, like an attention bias
    sizes: tuple[int, ...] | None = None  # it gives an op's output shape, which is this


def usage_of(model: Model, subgraph: Subgraph, tensor: Tensor) -> Usage:
    usage = Usage()
    for op, place, intact in _uses(model, subgraph, tensor):
        domain = definition(op).domain(op, place) or Domain()
        if rows := domain.rows:
            usage.table = min(rows, usage.table or rows)
            if intact and domain.strict:
                usage.strict_table = min(rows, usage.strict_table or rows)
        usage.positive |= domain.positive
        usage.added |= intact and domain.added
        if domain.sizes is not None and op.inputs[place] is tensor:
            usage.sizes = domain.sizes
    return usage


def _uses(model: Model, subgraph: Subgraph, tensor: Tensor) -> Iterator[tuple[Op, int, bool]]:
    """Each op that the values reach, at which operand, and whether all arrive unchanged."""
    reached = {tensor: (0, True)}
    pending = [subgraph]
    for graph in pending:
        for op in graph.ops:
            for place, operand in enumerate(op.inputs):
                if operand is None or operand not in reached:
                    continue
                steps, intact = reached[operand]
                yield op, place, intact
                if has_role(op, "composite"):
                    for body in (model.subgraphs[index] for index in op.callees):
                        reached |= dict.fromkeys(body.inputs[place : place + 1], (steps, False))
                        pending += [] if body in pending else [body]
                elif place == 0 and definition(op).carries == "all":
                    reached |= dict.fromkeys(op.outputs, (steps, intact))
                elif steps < _MAX_STEPS and _passes_on(op, place):
                    reached |= dict.fromkeys(op.outputs, (steps + 1, False))


def _passes_on(op: Op, place: int) -> bool:
    """Whether the result stays near these values, as in `where(id < 0, id + size, id)`."""
    carries, squares = definition(op).carries, has_role(op, "product") and is_square(op)
    return (carries == "near" and not squares) or (carries == "some" and place == 0)
