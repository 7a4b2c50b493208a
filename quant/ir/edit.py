"""Small edits of a graph, shared by the passes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from quant.ir.graph import Model, Op, Subgraph, Tensor


def clone(model: Model) -> Model:
    """A copy whose ops can be edited. Its tensors are shared: replace them, never change them."""
    subgraphs = [
        Subgraph(list(s.inputs), list(s.outputs), [clone_op(op) for op in s.ops], s.name)
        for s in model.subgraphs
    ]
    return replace(model, subgraphs=subgraphs)


def clone_op(op: Op) -> Op:
    return replace(op, inputs=list(op.inputs), outputs=list(op.outputs))


def rooted_at(model: Model, index: int) -> Model:
    """One subgraph and those that it calls, as a model that shares their tensors."""
    order, places = [index], {index: 0}
    for old in order:  # the list grows as calls are found
        for callee in (callee for op in model.subgraphs[old].ops for callee in op.callees):
            if callee not in places:
                places[callee] = len(order)
                order.append(callee)
    return Model([renumbered(model.subgraphs[old], places) for old in order])


def renumbered(subgraph: Subgraph, places: Mapping[int, int]) -> Subgraph:
    """The subgraph, for a model in which its callees stand at other places."""
    ops = [
        replace(op, callees=tuple(places[old] for old in op.callees)) if op.callees else op
        for op in subgraph.ops
    ]
    return replace(subgraph, ops=ops)


def replace_uses(subgraph: Subgraph, new: Mapping[Tensor, Tensor]) -> None:
    """Have ops and outputs read other tensors. What replaces a tensor may be replaced in turn."""

    def last(tensor: Tensor) -> Tensor:
        while tensor in new:
            tensor = new[tensor]
        return tensor

    for op in subgraph.ops:
        op.inputs = [tensor and last(tensor) for tensor in op.inputs]
    subgraph.outputs = list(map(last, subgraph.outputs))


def prune(subgraph: Subgraph) -> None:
    """Drop the ops that no output depends on. A call, or an op with no result, may change state."""
    needed, kept = set(subgraph.outputs), []
    for op in reversed(subgraph.ops):
        if op.callees or not op.outputs or needed.intersection(op.outputs):
            kept.append(op)
            needed.update(op.operands)
    subgraph.ops = kept[::-1]


def sole_consumers(subgraph: Subgraph) -> dict[Tensor, Op]:
    """For each tensor that only one op reads, and that is no output: that op."""
    outputs = set(subgraph.outputs)
    readers = subgraph.consumers().items()
    return {tensor: ops[0] for tensor, ops in readers if len(ops) == 1 and tensor not in outputs}


def expand(subgraph: Subgraph, rule: Callable[[Op], Iterable[Op] | None]) -> None:
    """Replace each op for which the rule gives other ops. Overrides still see the old op."""
    ops: list[Op] = []
    for op in subgraph.ops:
        replacement = rule(op)
        if replacement is None:
            ops.append(op)
        else:
            ops += [replace(new, origin=op.layer) for new in replacement]
    subgraph.ops = ops
    prune(subgraph)


class Groups(dict[Any, Any]):
    """Disjoint sets."""

    def find(self, member: Any) -> Any:
        while (parent := self.setdefault(member, member)) != member:
            self[member] = self[parent]
            member = self[member]
        return member

    def join(self, first: Any, second: Any) -> None:
        self[self.find(second)] = self.find(first)
