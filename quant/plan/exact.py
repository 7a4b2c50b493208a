"""Finds the float values that must not be rounded, and the ops that therefore stay float."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ops.control import DETECTOR
from quant.ops.roles import has_role, only_moves, real_operands, real_results


def exact_ops(model: Model) -> dict[Op, str | None]:
    """Each such op, with the reason if users should hear of it."""
    ops: dict[Op, str | None] = {}
    for subgraph in model.subgraphs:
        exact = exact_tensors(subgraph)
        for op in subgraph.ops if exact else ():
            reads = exact.intersection(op.operands) and (
                only_moves(op) or has_role(op, "comparison", "cast")
            )
            if reads or (
                exact.intersection(op.outputs) and (only_moves(op) or _follows(op, exact))
            ):
                ops[op] = None
    for op in model.ops():
        if has_role(op, "loop"):
            condition, body = (model.subgraphs[index] for index in op.callees)
            ops |= dict.fromkeys(condition.ops)
            reason = "a loop's condition reads it, and might never turn false once it is rounded"
            ops |= dict.fromkeys(_steering(condition, body), reason)
    return ops


def exact_tensors(subgraph: Subgraph) -> set[Tensor]:
    """Whole numbers that are kept in floats, such as token ids, and a detector's results."""
    ids = [op.input(0) for op in subgraph.ops if has_role(op, "cast") and "int" in op.output.dtype]
    exact = _sources(subgraph, [tensor for tensor in ids if tensor.is_float], only_moves)
    detected: set[Tensor] = set()
    for op in subgraph.ops:
        if op.custom_code == DETECTOR or _follows(op, detected):
            detected.update(real_results(op))
    return exact | detected


def _follows(op: Op, tensors: set[Tensor]) -> bool:
    """Whether the op only rearranges or shifts these tensors."""
    if not tensors or not (only_moves(op) or has_role(op, "arithmetic")):
        return False
    live = [tensor for tensor in real_operands(op) if not tensor.is_constant]
    return bool(live) and tensors.issuperset(live)


def _sources(
    subgraph: Subgraph, tensors: Iterable[Tensor], through: Callable[[Op], bool] = bool
) -> set[Tensor]:
    """The tensors, and the live ones that they are made from."""
    found = set(tensors)
    for op in reversed(subgraph.ops if found else ()):
        if found.intersection(op.outputs) and through(op):
            found.update(tensor for tensor in op.operands if not tensor.is_constant)
    return found


def _steering(condition: Subgraph, body: Subgraph) -> list[Op]:
    """The ops of a loop's body that decide when it ends, unless a counter ends it anyway."""
    last = condition.producers().get(condition.outputs[0])
    tests = last.operands if last and last.kind == "LOGICAL_AND" else condition.outputs
    fewest: list[Op] | None = None
    for test in tests:
        read, feeding = _sources(condition, [test]), set[Tensor]()
        places = [place for place, tensor in enumerate(condition.inputs) if tensor in read]
        while new := {body.outputs[place] for place in places} - feeding:
            feeding |= _sources(body, new)
            places = [place for place, tensor in enumerate(body.inputs) if tensor in feeding]
        ops = [op for op in body.ops if feeding.intersection(op.outputs) and real_operands(op)]
        if not test.is_constant and (fewest is None or len(ops) < len(fewest)):
            fewest = ops
    return fewest or []
