"""Refuses a graph whose ops are not connected as their kernels assume. LiteRT would crash on it."""

from __future__ import annotations

from collections.abc import Iterator

from quant.api.errors import InputError
from quant.ir.graph import Model, Op, Subgraph
from quant.ops.roles import RULES

_FILTER_RANKS = {"CONV_2D": 4, "DEPTHWISE_CONV_2D": 4, "TRANSPOSE_CONV": 4, "FULLY_CONNECTED": 2}


def check_wiring(model: Model) -> None:
    faults = [fault for subgraph in model.subgraphs for fault in _faults(subgraph)]
    if not any(entry.subgraph.outputs for entry in model.entries()):
        faults.append("it has no outputs")
    if faults:
        raise InputError("bad_model", f"The model is damaged: {faults[0]}. Export it again.")


def _faults(subgraph: Subgraph) -> Iterator[str]:
    written = set(subgraph.inputs)
    for op in subgraph.ops:
        for tensor in op.operands:
            if not (
                tensor in written or tensor.is_constant or tensor.is_variable or not tensor.size
            ):
                yield f"{op.label} reads {tensor.name}, which has no values by then"
        if op.kind in RULES and not _is_complete(op):
            yield f"{op.label} at {op.name} has a tensor missing, or one of the wrong rank"
        written.update(op.outputs)


def _is_complete(op: Op) -> bool:
    filter = RULES[op.kind].filter
    needed = max(filter.index, filter.source) + 1 if filter else max(len(op.inputs), 1)
    if not op.outputs or len(op.inputs) < needed or None in op.inputs[:needed]:
        return False
    return op.kind not in _FILTER_RANKS or len(op.input(1).shape) == _FILTER_RANKS[op.kind]
