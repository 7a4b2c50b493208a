"""What a graph does with an input, and so which values make sense there."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from quant.ir.graph import Model, Op, Subgraph, Tensor

# Ops that pass on the values of their first operand: all of them, or some.
_KEEPING = {"RESHAPE", "CAST", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "TILE", "BROADCAST_TO"}
_SELECTING = {"STRIDED_SLICE", "SLICE", "UNPACK", "GATHER", "PAD", "MEAN", "SUM", "REDUCE_MAX"}
# Ops whose result stays near any of their operands, as in `where(id < 0, id + size, id)`.
_MIXING = {"CONCATENATION", "PACK", "ADD", "MUL", "MINIMUM", "MAXIMUM", "SELECT", "SELECT_V2"}
_NEED_POSITIVE = {("LOG", 0), ("SQRT", 0), ("RSQRT", 0), ("POW", 0)}
_DIVISORS = {("DIV", 1), ("FLOOR_DIV", 1), ("FLOOR_MOD", 1)}
_STRICT_LOOKUPS = ("GATHER", "EMBEDDING_LOOKUP")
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
        if rows := _table_rows(op, place):
            usage.table = min(rows, usage.table or rows)
            if intact and op.kind in _STRICT_LOOKUPS and not op.input(1 - place).open_shape:
                usage.strict_table = min(rows, usage.strict_table or rows)
        usage.positive |= (op.kind, place) in _NEED_POSITIVE | _DIVISORS
        usage.added |= intact and op.kind == "ADD"
        if place == 1 and op.inputs[1] is tensor and op.outputs:
            if op.kind in ("RESHAPE", "BROADCAST_TO"):
                usage.sizes = op.output.shape
            elif op.kind.startswith("RESIZE_"):
                usage.sizes = op.output.shape[1:3]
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
                if op.kind == "STABLEHLO_COMPOSITE":
                    for body in (model.subgraphs[index] for index in op.called_subgraphs):
                        reached |= dict.fromkeys(body.inputs[place : place + 1], (steps, False))
                        pending += [] if body in pending else [body]
                elif place == 0 and op.kind in _KEEPING:
                    reached |= dict.fromkeys(op.outputs, (steps, intact))
                elif steps < _MAX_STEPS and _passes_on(op, place):
                    reached |= dict.fromkeys(op.outputs, (steps + 1, False))


def _passes_on(op: Op, place: int) -> bool:
    squares = op.kind == "MUL" and len(set(op.inputs)) == 1
    return (op.kind in _MIXING and not squares) or (op.kind in _SELECTING and place == 0)


def _table_rows(op: Op, place: int) -> int | None:
    if (other := op.optional_input(1 - place) if place < 2 else None) is None:
        return None
    if (op.kind, place) == ("ONE_HOT", 0) and other.is_constant:
        return int(other.values.max(initial=0))
    if (op.kind, place) == ("GATHER_ND", 1):
        return min(other.shape[: sum(op.input(1).shape[-1:])], default=None)
    if (op.kind, place) in (("GATHER", 1), ("EMBEDDING_LOOKUP", 0)) and other.shape:
        return other.shape[getattr(op.options, "axis", 0) % len(other.shape)]
    return None
