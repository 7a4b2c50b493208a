"""Freezes the variables that only an initializer assigns. A streaming model's state is kept."""

from __future__ import annotations

from collections import defaultdict

from quant.ir.edit import Groups, identity, prune
from quant.ir.graph import Model, Op


def variable_uses(model: Model) -> list[list[Op]]:
    """For each variable, the ops that read or assign it, through whichever handle."""
    handles = Groups()
    for op in model.ops():
        if op.kind == "VAR_HANDLE":
            handles.join((op.options.container or b"", op.options.sharedName), op.output)
        for callee in (model.subgraphs[index] for index in op.called_subgraphs):
            passed = zip(op.operands[op.kind == "IF" :], callee.inputs, strict=False)
            for outer, inner in (*passed, *zip(op.outputs, callee.outputs, strict=False)):
                if outer.dtype == inner.dtype == "resource":
                    handles.join(outer, inner)
    uses = defaultdict(list)
    for op in model.ops():
        if op.kind in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
            uses[handles.find(op.input(0))].append(op)
    return list(uses.values())


def freeze_variables(model: Model) -> None:
    calls = [op for op in model.ops() if op.kind == "CALL_ONCE"]
    if not calls:
        return
    initial = {op for call in calls for op in model.subgraphs[call.called_subgraphs[0]].ops}
    dropped = set()
    for uses in variable_uses(model):
        writes = [op for op in uses if op.kind == "ASSIGN_VARIABLE"]
        if len(writes) == 1 and writes[0] in initial and writes[0].input(1).is_constant:
            dropped.add(writes[0])
            for op in uses:
                if op is not writes[0]:
                    copy = identity(writes[0].input(1), op.output)[0]  # which is folded next
                    op.kind, op.inputs, op.options = copy.kind, copy.inputs, copy.options
    for subgraph in model.subgraphs:
        subgraph.ops = [op for op in subgraph.ops if op not in dropped]
        prune(subgraph)
    idle = {call for call in calls if not model.subgraphs[call.called_subgraphs[0]].ops}
    for subgraph in model.subgraphs:
        subgraph.ops = [op for op in subgraph.ops if op not in idle]
