"""Merges an op into its neighbour. Every tensor that disappears is one rounding less."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quant.backends.litert import schema
from quant.ir.edit import prune, sole_consumers, with_options
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ops.roles import constant_filter, fused_activation, scalar_operand

_FUSED_CODES = {"RELU": schema.RELU, "RELU6": schema.RELU6, "RELU_N1_TO_1": schema.RELU_N1_TO_1}
_FUSING = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV", "ADD", "SUB", "MUL")
_REARRANGING = ("RESHAPE", "TRANSPOSE")
_LINEAR_IN_FIRST = (*_REARRANGING, "BATCH_MATMUL", "MEAN", "SUM")


def fuse_activations(subgraph: Subgraph) -> None:
    sole, fused = sole_consumers(subgraph), set()
    for op in subgraph.ops:
        if op.kind not in _FUSING or op.options is None or fused_activation(op):
            continue
        reader = sole.get(op.output)
        if reader and reader.kind in _FUSED_CODES and op.output.is_float:
            op.options = with_options(op, "", fusedActivationFunction=_FUSED_CODES[reader.kind])
            op.origin, op.outputs = op.layer, list(reader.outputs)
            fused.add(reader)
    subgraph.ops = [op for op in subgraph.ops if op not in fused]


def fold_padding(subgraph: Subgraph) -> None:
    """PAD and then a VALID convolution is a SAME convolution, if the amounts are SAME's."""
    producers = subgraph.producers()
    for op in subgraph.ops:
        if op.kind not in ("CONV_2D", "DEPTHWISE_CONV_2D") or op.options.padding != schema.VALID:
            continue
        pad = producers.get(op.input(0))
        if pad and pad.kind == "PAD" and pad.input(1).is_constant:
            source = pad.input(0)
            fixed_size = -1 not in (source.open_shape or ())[1:]
            amounts = [[0, 0], *same_padding(op, source.shape), [0, 0]]
            if fixed_size and pad.input(1).values.tolist() == amounts:
                op.inputs[0] = source
                op.options = with_options(op, "", padding=schema.SAME)
    prune(subgraph)


def same_padding(op: Op, shape: tuple[int, ...]) -> list[list[int]]:
    """The rows and the columns that SAME adds before and after an input of this shape."""
    strides = op.options.strideH, op.options.strideW
    if "POOL" in op.kind:
        window, dilations = (op.options.filterHeight, op.options.filterWidth), (1, 1)
    else:
        window = op.input(1).shape[1], op.input(1).shape[2]
        dilations = op.options.dilationHFactor, op.options.dilationWFactor
    amounts = []
    for size, taps, stride, dilation in zip(shape[1:3], window, strides, dilations, strict=True):
        total = max((-(-size // stride) - 1) * stride + (taps - 1) * dilation + 1 - size, 0)
        amounts.append([total // 2, total - total // 2])
    return amounts


def fold_scalars(subgraph: Subgraph, shared: set[Tensor]) -> None:
    """Move a multiplication by a positive number up into the filter that feeds it."""
    sole, producers = sole_consumers(subgraph), subgraph.producers()
    folded = set()
    for op in subgraph.ops:
        found = scalar_operand(op) if op.kind == "MUL" and not fused_activation(op) else None
        if not found or not 0 < found[1] < np.inf:
            continue
        (tensor, factor), mixed = found, False
        while tensor in sole and tensor in producers and not constant_filter(producers[tensor]):
            if producers[tensor].kind not in _LINEAR_IN_FIRST:
                break
            if producers[tensor].operands.count(producers[tensor].input(0)) > 1:
                break
            mixed |= producers[tensor].kind not in _REARRANGING
            tensor = producers[tensor].input(0)
        owner = producers.get(tensor) if tensor in sole else None
        if owner is None or not _takes_factor(owner, factor, mixed) or shared & {*owner.operands}:
            continue
        owner.inputs = [
            replace(t, data=t.values * np.float32(factor))
            if t and t.is_constant and t.is_float
            else t
            for t in owner.inputs
        ]
        if fused_activation(owner) == schema.RELU6:  # a hard sigmoid
            owner.options = with_options(owner, "", fusedActivationFunction=schema.NO_ACTIVATION)
            op.origin, op.kind, op.inputs, op.options = op.layer, "RELU_0_TO_1", [found[0]], None
        else:
            last = producers[op.output] = producers[found[0]]
            last.origin, last.outputs = last.layer, [op.output]
            folded.add(op)
    subgraph.ops = [op for op in subgraph.ops if op not in folded]


def _takes_factor(op: Op, factor: float, mixed: bool) -> bool:
    filter = constant_filter(op)
    if filter is None or op.input(filter.source).is_constant or any(t.trained for t in op.operands):
        return False
    if fused_activation(op) == schema.RELU6:
        return abs(factor * 6 - 1) < 1e-5 and not mixed  # the clip moves to the MUL's place
    return fused_activation(op) in (schema.NO_ACTIVATION, schema.RELU)
