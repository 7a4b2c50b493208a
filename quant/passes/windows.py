"""Spells filters, pools and resizes in forms that a device takes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from quant.backends.litert.schema import SAME, VALID, options
from quant.ir.edit import Chain, with_options
from quant.ir.graph import Op, Tensor
from quant.ops.roles import constant_filter, fused_activation
from quant.passes.canonicalize.fuse import same_padding
from quant.passes.moves import finished, padded, shaped, source_positions, taken, transposed

_FILTERS = ("CONV_2D", "DEPTHWISE_CONV_2D")


def as_padded_window(op: Op) -> list[Op] | None:
    """An NPU takes long strides only with VALID padding."""
    if op.kind not in (*_FILTERS, "MAX_POOL_2D") or op.options.padding != SAME:
        return None
    chain, source = Chain(op.output), op.input(0)
    # Mirrored values lie in the same window, so they change no maximum.
    kind = "MIRROR_PAD" if op.kind == "MAX_POOL_2D" else "PAD"
    source = padded(chain, source, [[0, 0], *same_padding(op, source.shape), [0, 0]], kind)
    opts = with_options(op, "", padding=VALID)
    chain.add("valid", op.kind, [source, *op.inputs[1:]], op.output.shape, opts)
    return chain.finish()


def as_corrected_sum(op: Op) -> list[Op] | None:
    """A padded average as a filter of ones, divided by the number of real values in each window."""
    if op.kind != "AVERAGE_POOL_2D" or op.options.padding != SAME:
        return None
    chain, source, pool = Chain(op.output), op.input(0), op.options
    window, depth = (pool.filterHeight, pool.filterWidth), source.shape[3]
    inputs = [source, chain.constant("ones", np.ones((1, *window, depth)))]
    inputs.append(chain.constant("zero", np.zeros(depth)))
    opts = options("DepthwiseConv2D", padding=SAME, strideH=pool.strideH, strideW=pool.strideW)
    opts.depthMultiplier = 1
    total = chain.add("total", "DEPTHWISE_CONV_2D", inputs, op.output.shape, opts)
    real = np.pad(np.ones(source.shape[1:3]), same_padding(op, source.shape))
    counts = sliding_window_view(real, window)[:: pool.strideH, :: pool.strideW].sum(axis=(2, 3))
    chain.apply("MUL", total, chain.constant("shares", 1 / counts[..., None]))
    chain.ops[-1].options.fusedActivationFunction = fused_activation(op)
    return chain.finish()


def as_padded_rows(op: Op) -> list[Op] | None:
    """The same PAD of an image, in a shape that a compiler will not merge into the next op."""
    if op.kind != "PAD" or not op.input(1).is_constant or op.input(1).values[::3].any():
        return None
    chain, (batch, height, width, depth) = Chain(op.output), op.input(0).shape
    _, rows, columns, _ = op.input(1).values
    flat = shaped(chain, op.input(0), 1, batch, height, width * depth)
    amounts = [[0, 0], [0, 0], rows.tolist(), (columns * depth).tolist()]
    return finished(chain, padded(chain, flat, amounts))


def as_short_strides(op: Op) -> list[Op] | None:
    """A long stride as a short one, of whose results only some are kept."""
    if op.kind not in _FILTERS or op.options.padding != VALID:
        return None
    chain, (batch, *counts, depth) = Chain(op.output), op.output.shape
    strides = op.options.strideH, op.options.strideW
    dilations = op.options.dilationHFactor, op.options.dilationWFactor
    short = [max(step for step in (1, 2, 3) if stride % step == 0) for stride in strides]
    if tuple(short) == strides:
        return None
    sizes = zip(op.input(0).shape[1:3], op.input(1).shape[1:3], dilations, short, strict=True)
    dense = [(size - (taps - 1) * gap - 1) // step + 1 for size, taps, gap, step in sizes]
    opts = with_options(op, "", strideH=short[0], strideW=short[1])
    source: Tensor | None = chain.add("dense", op.kind, op.inputs, (batch, *dense, depth), opts)
    for axis, count in enumerate(counts):
        picks = np.arange(count) * (strides[axis] // short[axis])
        source = source and taken(chain, source, axis + 1, picks)
    return finished(chain, source) if source else None


def as_spread_convolution(op: Op) -> list[Op] | None:
    """TRANSPOSE_CONV as CONV_2D with the filter mirrored, on an input with zeros in between."""
    if op.kind != "TRANSPOSE_CONV" or not constant_filter(op):
        return None
    chain, weights, source = Chain(op.output), op.input(1), op.input(2)
    batch, height, width, depth = source.shape
    down, across = op.options.strideH, op.options.strideW
    rows = shaped(chain, source, 1, batch * height, width, depth)
    rows = padded(chain, rows, [[0, 0], [0, 0], [0, 0], [0, (across - 1) * depth]])
    rows = shaped(chain, rows, 1, batch * height, width * across, depth)
    rows = padded(chain, rows, [[0, 0], [0, 0], [0, (down - 1) * width * across], [0, 0]])
    spread = shaped(chain, rows, batch, height * down, width * across, depth)
    amounts = []
    for axis, stride in ((1, down), (2, across)):
        taps, size = weights.shape[axis], op.output.shape[axis]
        cropped = max((-(-size // stride) - 1) * stride + taps - size, 0) // 2
        before = taps - 1 - (cropped if op.options.padding == SAME else 0)
        amounts.append([before, size + taps - 1 - before - spread.shape[axis]])
    whole = padded(chain, spread, [[0, 0], *np.maximum(amounts, 0).tolist(), [0, 0]])
    for axis, (_, after) in enumerate(amounts, 1):
        whole = taken(chain, whole, axis, range(whole.shape[axis] + min(after, 0))) or whole
    mirrored = replace(weights, data=np.ascontiguousarray(weights.values[:, ::-1, ::-1]))
    return finished(chain, _convolved(chain, op, whole, mirrored, 3, op.output.shape))


def as_pointwise_convolution(op: Op) -> list[Op] | None:
    """Micro's dense kernel takes int4 with one scale. Its convolution takes one per channel."""
    if op.kind != "FULLY_CONNECTED" or not constant_filter(op):
        return None
    chain, weights, (units, width) = Chain(op.output), op.input(1), op.input(1).shape
    if weights.trained and weights.trained.scale.size > 1 and weights.trained.axis != 0:
        return None
    rows, shape = op.input(0).size // width, (units, 1, 1, width)
    weights = replace(weights, shape=shape, data=weights.values.reshape(shape))
    source = shaped(chain, op.input(0), 1, 1, rows, width)
    return finished(chain, _convolved(chain, op, source, weights, 2, (1, 1, rows, units)))


def _convolved(
    chain: Chain, op: Op, source: Tensor, weights: Tensor, bias: int, shape: tuple[int, ...]
) -> Tensor:
    opts = options("Conv2D", padding=VALID, strideH=1, strideW=1)
    opts.fusedActivationFunction = fused_activation(op)
    offsets = op.optional_input(bias) or chain.constant("bias", np.zeros(shape[3]))
    return chain.add("filtered", "CONV_2D", [source, weights, offsets], shape, opts)


def as_interpolating_products(op: Op) -> list[Op] | None:
    """A bilinear resize by any factor is a matrix along the height, and one along the width."""
    if op.kind != "RESIZE_BILINEAR":
        return None
    chain = Chain(op.output)
    tensor = transposed(chain, op.input(0), 0, 3, 1, 2)
    for axis, order in ((2, (0, 1, 3, 2)), (1, (0, 3, 2, 1))):
        size, places = source_positions(op, axis)
        places = np.clip(places - op.options.halfPixelCenters / 2, 0, size - 1)
        matrix = np.maximum(1 - np.abs(places[:, None] - np.arange(size)), 0)
        inputs = [tensor, chain.constant(f"shares{axis}", matrix), None]
        opts, shape = options("FullyConnected", keepNumDims=True), (*tensor.shape[:3], len(matrix))
        tensor = chain.add(f"axis{axis}", "FULLY_CONNECTED", inputs, shape, opts)
        tensor = transposed(chain, tensor, *order)
    return chain.finish()
