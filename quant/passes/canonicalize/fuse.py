"""Merges an op into its neighbour. Every tensor that disappears is one rounding less."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quant.ir.edit import prune, sole_consumers
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ir.options import Fused, Windowed
from quant.ir.window import Window
from quant.ops.arithmetic import is_square
from quant.ops.common import scalar_operand
from quant.ops.roles import (
    FUSED_CLAMPS,
    clamp_of,
    constant_filter,
    filter_layout,
    has_role,
    only_clamps,
    only_moves,
)

_FUSED = {clamp: activation for activation, clamp in FUSED_CLAMPS.items()}


def fuse_activations(subgraph: Subgraph) -> None:
    sole, fused = sole_consumers(subgraph), set()
    for op in subgraph.ops:
        if (
            not has_role(op, "fuses")
            or not isinstance(op.options, Fused)
            or op.activation != "NONE"
        ):
            continue
        reader = sole.get(op.output)
        if reader and only_clamps(reader) and clamp_of(reader) in _FUSED and op.output.is_float:
            op.options = replace(op.options, activation=_FUSED[clamp_of(reader)])
            op.origin, op.outputs = op.layer, list(reader.outputs)
            fused.add(reader)
    subgraph.ops = [op for op in subgraph.ops if op not in fused]


def fold_padding(subgraph: Subgraph) -> None:
    """PAD and then a VALID convolution is a SAME convolution, if the amounts are SAME's."""
    producers = subgraph.producers()
    for op in subgraph.ops:
        if filter_layout(op) not in ("convolution", "depthwise"):
            continue
        pad, options = producers.get(op.input(0)), op.options_as(Windowed)
        if options.padding == "VALID" and pad and pad.kind == "PAD" and pad.input(1).is_constant:
            source, same = pad.input(0), replace(op, options=replace(options, padding="SAME"))
            fixed_size = -1 not in (source.open_shape or ())[1:]
            amounts = [[0, 0], *Window.of(same, source.shape).padding, [0, 0]]
            if fixed_size and pad.input(1).values.tolist() == amounts:
                op.inputs[0], op.options = source, same.options
    prune(subgraph)


def fold_scalars(subgraph: Subgraph, shared: set[Tensor]) -> None:
    """Move a multiplication by a positive number up into the filter that feeds it."""
    sole, producers = sole_consumers(subgraph), subgraph.producers()
    folded = set()
    for op in subgraph.ops:
        found = scalar_operand(op) if op.kind == "MUL" and op.activation == "NONE" else None
        if not found or not 0 < found[1] < np.inf:
            continue
        tensor, factor = found
        path = _linear_path(tensor, sole, producers)
        if not path or not _takes_factor(path, factor) or not shared.isdisjoint(path[-1].operands):
            continue
        owner = path[-1]
        owner.inputs = [
            t.with_values(t.values * np.float32(factor))
            if t and t.is_constant and t.is_float
            else t
            for t in owner.inputs
        ]
        if owner.activation == "RELU6":  # a hard sigmoid
            owner.options = replace(owner.options_as(Fused), activation="NONE")
            op.origin, op.kind, op.inputs, op.options = op.layer, "RELU_0_TO_1", [tensor], None
        else:
            last = producers[op.output] = path[0]
            last.origin, last.outputs = last.layer, [op.output]
            folded.add(op)
    subgraph.ops = [op for op in subgraph.ops if op not in folded]


def _linear_path(
    tensor: Tensor, sole: Mapping[Tensor, Op], producers: Mapping[Tensor, Op]
) -> list[Op]:
    """The ops back to a filter, if a factor passes through them and nothing else sees it."""
    path = []
    while tensor in sole and (op := producers.get(tensor)):
        path.append(op)
        if filter := constant_filter(op):
            return [] if op.input(filter.source).is_constant else path
        if not has_role(op, "linear") or is_square(op):
            break
        tensor = op.input(0)
    return []


def _takes_factor(path: list[Op], factor: float) -> bool:
    *between, owner = path
    if any(tensor.trained for tensor in owner.operands):
        return False
    if owner.activation == "RELU6":  # the clip moves to the end of the path
        return abs(factor * 6 - 1) < 1e-5 and all(map(only_moves, between))
    return owner.activation in ("NONE", "RELU")
