"""Freezes the variables that only an initializer assigns. A streaming model's state is kept."""

from __future__ import annotations

from collections import defaultdict

from quant.ir.edit import Groups, prune
from quant.ir.graph import Model, Op
from quant.ir.options import VarHandle
from quant.ops.chain import identity
from quant.ops.roles import has_role, passed_operands


def variable_uses(model: Model) -> list[list[Op]]:
    """For each variable, the ops that read or assign it, through whichever handle."""
    handles = Groups()
    for op in model.ops():
        if isinstance(op.options, VarHandle):
            handles.join((op.options.container or "", op.options.shared_name), op.output)
        for callee in (model.subgraphs[index] for index in op.callees):
            passed = zip(passed_operands(op), callee.inputs, strict=False)
            for outer, inner in (*passed, *zip(op.outputs, callee.outputs, strict=False)):
                if outer.dtype == inner.dtype == "resource":
                    handles.join(outer, inner)
    uses = defaultdict(list)
    for op in model.ops():
        if has_role(op, "reads state", "writes state"):
            uses[handles.find(op.input(0))].append(op)
    return list(uses.values())


def freeze_variables(model: Model) -> None:
    calls = [op for op in model.ops() if has_role(op, "initializer")]
    if not calls:
        return
    initial = {op for call in calls for op in model.subgraphs[call.callees[0]].ops}
    dropped = set()
    for uses in variable_uses(model):
        writes = [op for op in uses if has_role(op, "writes state")]
        if len(writes) == 1 and writes[0] in initial and writes[0].input(1).is_constant:
            dropped.add(writes[0])
            for op in uses:
                if op is not writes[0]:
                    copy = identity(writes[0].input(1), op.output)[0]  # which is folded next
                    op.kind, op.inputs, op.options = copy.kind, copy.inputs, copy.options
    for subgraph in model.subgraphs:
        subgraph.ops = [op for op in subgraph.ops if op not in dropped]
        prune(subgraph)
    idle = {call for call in calls if not model.subgraphs[call.callees[0]].ops}
    for subgraph in model.subgraphs:
        subgraph.ops = [op for op in subgraph.ops if op not in idle]
