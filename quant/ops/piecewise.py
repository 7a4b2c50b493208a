"""Spells an op with several plainer ones of its own kind, for a device whose kernel is narrow."""

from __future__ import annotations

from dataclasses import replace
from math import prod

import numpy as np

from quant.ir.graph import Op, Shape, Tensor
from quant.ir.options import BatchMatMul, Conv2D, FullyConnected, Split
from quant.ir.window import Window
from quant.ops.chain import Chain

_CLAMPS = ("RELU", "RELU6", "RELU_N1_TO_1")


def _rows_of(weights: Tensor, start: int, stop: int) -> Tensor:
    """Some output channels of a filter or a bias."""
    part = weights.derived(("rows", start, stop), lambda values: values[start:stop].copy())
    trained = weights.trained
    if trained and trained.scale.size > 1 and trained.axis == 0:
        trained = replace(trained, scale=trained.scale[start:stop])
    return replace(part, name=f"{weights.name}/{start}", trained=trained)


def as_separate_groups(op: Op) -> list[Op] | None:
    source, weights, chain = op.input(0), op.input(1), Chain(op.output)
    channels, depth = weights.shape[0], weights.shape[3]
    bias = op.optional_input(2) or chain.constant("bias", np.zeros(channels))
    if (groups := source.shape[3] // depth) < 2 or not (weights.is_constant and bias.is_constant):
        return None
    parts = [Tensor(f"{op.name}/group{i}", (*source.shape[:3], depth)) for i in range(groups)]
    axis = chain.constant("axis", 3, "int32")
    chain.ops.append(Op("SPLIT", [axis, source], parts, Split(num_splits=groups)))
    width, results = channels // groups, []
    for start, part in zip(range(0, channels, width), parts, strict=True):
        inputs = [part, *(_rows_of(tensor, start, start + width) for tensor in (weights, bias))]
        shape = (*op.output.shape[:3], width)
        results.append(chain.add(f"from{start}", op.kind, inputs, shape, op.options))
    return chain.finish(chain.joined(results, 3))


def as_cropped_transposition(op: Op) -> list[Op] | None:
    """TRANSPOSE_CONV with a bias, no padding and no clamp. Further ops crop and clamp."""
    if op.activation not in ("NONE", *_CLAMPS):
        return None
    chain, window, source = Chain(op.output), Window.of(op, op.output.shape), op.input(2)
    batch, *sides, channels = op.output.shape
    steps = zip(source.shape[1:3], window.strides, window.taps, strict=True)
    whole = [count * stride + max(taps - stride, 0) for count, stride, taps in steps]
    starts = [before for before, _ in window.padding]
    if np.greater(np.add(starts, sides), whole).any():
        return None
    shape = (batch, *whole, channels)
    bias = op.optional_input(3) or chain.constant("bias", np.zeros(channels))
    inputs = [chain.constant("shape", shape, "int32"), op.input(1), source, bias]
    options = replace(op.options_as(Conv2D), padding="VALID", activation="NONE")
    result = chain.add("whole", op.kind, inputs, shape, options)
    if shape != op.output.shape:
        result = chain.moved("SLICE", result, [[0, *starts, 0], op.output.shape], op.output.shape)
    return chain.finish(result if op.activation == "NONE" else chain.apply(op.activation, result))


def as_dense_rows(op: Op) -> list[Op]:
    """A dense layer on a matrix."""
    chain, (units, width) = Chain(op.output), op.input(1).shape
    rows = chain.shaped(op.input(0), op.input(0).size // width, width)
    options = replace(op.options_as(FullyConnected), keep_num_dims=False)
    shape = (rows.shape[0], units)
    return chain.finish(chain.add("rows", op.kind, [rows, *op.inputs[1:]], shape, options))


def _spread(chain: Chain, tensor: Tensor, shape: Shape) -> Tensor:
    if tensor.size == prod(shape):
        return tensor
    if tensor.is_constant:
        return tensor.derived(("spread", shape), lambda a: np.broadcast_to(a, shape).copy())
    return chain.moved("BROADCAST_TO", tensor, [shape], shape)


def as_one_batch(op: Op) -> list[Op]:
    """A matrix product with one batch axis on both sides, and no constant to transpose."""
    chain, batch, options = Chain(op.output), op.output.shape[:-2], op.options_as(BatchMatMul)
    left, right = op.operands
    if right.is_constant and options.adj_y and not right.trained:
        right = right.derived("flipped", lambda values: values.mT.copy())
        options = replace(options, adj_y=False)
    if prod(right.shape[:-2]) == 1 and not options.adj_x:  # all rows meet the same matrix
        rows = left.size // left.shape[-1]
        sides = [chain.shaped(left, rows, left.shape[-1]), chain.shaped(right, *right.shape[-2:])]
        shape: Shape = (rows, op.output.shape[-1])
    else:
        spread = [_spread(chain, side, (*batch, *side.shape[-2:])) for side in (left, right)]
        sides = [chain.shaped(side, prod(batch), *side.shape[-2:]) for side in spread]
        shape = (prod(batch), *op.output.shape[-2:])
    return chain.finish(chain.add("product", op.kind, sides, shape, options))


def as_equal_ranks(op: Op) -> list[Op]:
    """An op that works value by value, with the axes that broadcasting implies written out."""
    chain, rank = Chain(op.output), len(op.output.shape)
    operands = [chain.shaped(t, *(1,) * (rank - len(t.shape)), *t.shape) for t in op.operands]
    return chain.finish(chain.add("ranked", op.kind, operands, op.output.shape, op.options))


def as_equal_shapes(op: Op) -> list[Op]:
    """An op that works value by value, on two rows of one length or on a row and a number."""
    chain, result = Chain(op.output), op.output
    rows = [
        chain.shaped(tensor, 1, 1)
        if tensor.size == 1
        else chain.shaped(_spread(chain, tensor, result.shape), 1, result.size)
        for tensor in op.operands
    ]
    return chain.finish(chain.add("row", op.kind, rows, (1, result.size), op.options, result.dtype))


def as_single_paddings(op: Op) -> list[Op] | None:
    """Any number of axes, padded one at a time."""
    if not op.input(1).is_constant:
        return None
    chain, tensor, sizes = Chain(op.output), op.input(0), list(op.input(0).shape)
    for axis, pair in enumerate(op.input(1).values.tolist()):
        if any(pair):
            outer, inner = prod(sizes[:axis]), prod(sizes[axis + 1 :])
            rows = chain.shaped(tensor, 1, outer, sizes[axis], inner)
            sizes[axis] += sum(pair)
            amounts = chain.constant(f"amounts{axis}", [[0, 0], [0, 0], pair, [0, 0]], "int32")
            inputs, shape = [rows, amounts, *op.inputs[2:]], (1, outer, sizes[axis], inner)
            tensor = chain.add(f"along{axis}", op.kind, inputs, shape, op.options, tensor.dtype)
    return chain.finish(tensor)
