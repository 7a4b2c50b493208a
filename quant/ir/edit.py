"""Small edits of a graph, shared by the passes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from quant.backends.litert.schema import TYPE_CODES, options
from quant.ir.graph import SUBGRAPH_FIELDS, Model, Op, Subgraph, Tensor

_SIDE_EFFECTS = ("ASSIGN_VARIABLE", "CALL_ONCE", "HASHTABLE_IMPORT", "WHILE", "IF")


def clone(model: Model) -> Model:
    """A copy whose ops can be edited. The tensors are shared, so replace those, not their data."""
    subgraphs = [
        Subgraph(list(s.inputs), list(s.outputs), [clone_op(op) for op in s.ops], s.name)
        for s in model.subgraphs
    ]
    return replace(model, subgraphs=subgraphs)


def clone_op(op: Op) -> Op:
    return replace(op, inputs=list(op.inputs), outputs=list(op.outputs))


def with_options(op: Op, table: str, **fields: Any) -> Any:
    """A changed copy of the op's options, which clones share."""
    changed = copy.copy(op.options) if op.options is not None else options(table)
    vars(changed).update(fields)
    return changed


def with_callees(op: Op, indices: list[int]) -> Op:
    """A copy of the op that calls other subgraphs, given in the order of `called_subgraphs`."""
    left = iter(indices)
    fields = {
        name: [next(left) for _ in old] if np.ndim(old) else next(left)
        for name in SUBGRAPH_FIELDS
        if (old := getattr(op.options, name, None)) is not None
    }
    return replace(clone_op(op), options=with_options(op, "", **fields))


def rooted_at(model: Model, index: int) -> Model:
    """One subgraph and those that it calls, as a model that shares their tensors."""
    order, subgraphs = [index], []
    for old in order:  # the list grows by the callees
        ops = []
        for op in model.subgraphs[old].ops:
            places = range(len(order), len(order) + len(op.called_subgraphs))
            order += op.called_subgraphs
            ops.append(with_callees(op, list(places)) if places else op)
        subgraphs.append(replace(model.subgraphs[old], ops=ops))
    return Model(subgraphs)


def identity(tensor: Tensor, result: Tensor) -> list[Op]:
    """Ops that copy a tensor. The format has no op for just that."""
    if not tensor.shape:
        return [Op("SQUEEZE", [tensor], [result], options("Squeeze"))]
    if not tensor.open_shape:
        sizes = Chain(result).constant("shape", tensor.shape, "int32")
        return [Op("RESHAPE", [tensor, sizes], [result])]
    sizes = Tensor(f"{result.name}/shape", (len(tensor.shape),), "int32")
    measure = Op("SHAPE", [tensor], [sizes], options("Shape", outType=TYPE_CODES["int32"]))
    return [measure, Op("RESHAPE", [tensor, sizes], [result])]


def prune(subgraph: Subgraph) -> None:
    """Drop the ops that no output depends on."""
    needed, kept = set(subgraph.outputs), []
    for op in reversed(subgraph.ops):
        if op.kind in _SIDE_EFFECTS or not op.outputs or needed.intersection(op.outputs):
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


class Chain:
    """Collects the ops that compute one result, naming the tensors in between after it."""

    def __init__(self, result: Tensor) -> None:
        self.result = result
        self.ops: list[Op] = []

    def constant(self, role: str, values: Any, dtype: str = "float32") -> Tensor:
        return Tensor.constant(f"{self.result.name}/{role}", values, dtype)

    def add(
        self, role: str, kind: str, inputs: list[Any], shape: tuple[int, ...], opts: Any = None
    ) -> Tensor:
        output = Tensor(f"{self.result.name}/{role}", shape)
        self.ops.append(Op(kind, inputs, [output], opts))
        return output

    def apply(self, kind: str, *operands: Tensor) -> Tensor:
        """An op that works value by value."""
        opts = options(kind.title()) if kind in ("ADD", "SUB", "MUL") else None
        shape = np.broadcast_shapes(*(tensor.shape for tensor in operands))
        return self.add(f"{kind.lower()}{len(self.ops)}", kind, list(operands), shape, opts)

    def reshape(self, role: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        if tensor.shape == shape:
            return tensor
        sizes = self.constant(f"{role}_shape", shape, "int32")
        output = self.add(role, "RESHAPE", [tensor, sizes], shape)
        output.dtype = tensor.dtype
        return output

    def finish(self) -> list[Op]:
        """The ops, the last of which now writes the result."""
        self.ops[-1].outputs = [self.result]
        return self.ops


def for_xnnpack(op: Op) -> list[Op]:
    """XNNPACK lacks a float RELU_0_TO_1, and leaving the delegate costs more than a second op."""
    if op.kind != "RELU_0_TO_1" or not op.output.is_float:
        return [op]
    chain = Chain(op.output)
    positive = chain.add("positive", "RELU", op.inputs, op.output.shape)
    chain.add("capped", "MINIMUM", [positive, chain.constant("one", 1)], op.output.shape)
    return chain.finish()


class Groups(dict[Any, Any]):
    """Disjoint sets."""

    def find(self, member: Any) -> Any:
        while (parent := self.setdefault(member, member)) != member:
            self[member] = self[parent]
            member = self[member]
        return member

    def join(self, first: Any, second: Any) -> None:
        self[self.find(second)] = self.find(first)
