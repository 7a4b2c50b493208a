"""Convolutions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial

import numpy as np

from quant.ir.graph import Op, Shape, Tensor
from quant.ir.grid import Array
from quant.ir.options import Conv2D, Conv3D, DepthwiseConv2D, StridedSlice, Weighted, Windowed
from quant.ir.window import Window, window_count
from quant.ops.chain import Chain
from quant.ops.common import is_static_float, numbers, with_integer_weights
from quant.ops.definition import Filter, IntegerKernel, OpDef, Rewrite
from quant.ops.piecewise import as_cropped_transposition, as_separate_groups

_NPU_STRIDES = (1, 2, 3)  # what Ethos-U55 takes with padding or dilation

_CONVOLUTION = Filter(
    layout="convolution", rank=4, axis=0, bias=2, int8=(4, 8), int16=(4, 8), hybrid=(4, 8)
)
_DEPTHWISE = Filter(
    layout="depthwise", rank=4, axis=3, bias=2, int8=(4, 8), int16=(8,), hybrid=(8,)
)
_TRANSPOSED = Filter(
    layout="transposed", rank=4, axis=0, bias=3, source=2, int8=(8,), int16=(8,), hybrid=(8,)
)


def _shape(op: Op, axis: int) -> list[Shape]:
    source = op.input(0).shape
    return [(source[0], *Window.of(op, source).coarse, op.input(1).shape[axis])]


def _volume_shape(op: Op) -> list[Shape]:
    (batch, *sides, _), (*taps, _, channels) = op.input(0).shape, op.input(1).shape
    options = op.options_as(Conv3D)
    steps = (options.stride_d, *options.strides), (options.dilation_d, *options.dilations)
    count = partial(window_count, same=options.padding == "SAME")
    return [(batch, *map(count, sides, taps, *steps), channels)]


def _spread_back(
    op: Op, g: Array, x: Array, through: Callable[[int, int, Array], Array]
) -> list[Array | None]:
    """`through` carries a gradient back through the tap at a row and a column."""
    if op.input(1).shape[1:3] == (1, 1) and x.shape[:3] == g.shape[:3]:
        return [through(0, 0, g)]
    result = np.zeros_like(x)
    for row, column, fine, coarse in Window.of(op, x.shape, g.shape).overlaps():
        result[fine] += through(row, column, g[coarse])
    return [result]


def _gradient(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    x, weights = xs[:2]
    groups = x.shape[3] // weights.shape[3]

    def through(row: int, column: int, part: Array) -> Array:
        rows = part.reshape(-1, groups, len(weights) // groups).transpose(1, 0, 2)
        spread = rows @ weights[:, row, column].reshape(groups, -1, weights.shape[3])
        return np.asarray(spread.transpose(1, 0, 2).reshape(*part.shape[:3], -1))

    return _spread_back(op, g, x, through)


def _depthwise_gradient(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    x, weights = xs[:2]

    def through(row: int, column: int, part: Array) -> Array:
        spread: Array = part * weights[0, row, column]
        if spread.shape[3] == x.shape[3]:
            return spread
        return np.asarray(spread.reshape(*part.shape[:3], x.shape[3], -1).sum(4))

    return _spread_back(op, g, x, through)


def _transposed_conv(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    result = np.zeros_like(xs[2])
    for row, column, fine, coarse in Window.of(op, g.shape, result.shape).overlaps():
        result[coarse] += g[fine] @ xs[1][:, row, column]
    return [None, None, result]


def is_grouped(op: Op) -> bool:
    return op.input(0).shape[3:] != op.input(1).shape[3:]


def is_pointwise(op: Op) -> bool:
    return op.input(1).shape[1:3] == op.options_as(Windowed).strides == (1, 1)


def _features(op: Op) -> list[tuple[int, bool]]:
    weights = op.input(1)
    return [
        (5 if weights.per_axis else 2, op.input(0).is_float),
        (6, is_grouped(op)),
        (7, weights.dtype == "int4"),
        (8, op.options_as(Weighted).bias_type != "float32"),
    ]


def as_padded_window(op: Op, mirrored: bool = False) -> list[Op] | None:
    """An NPU takes long strides only with VALID padding."""
    options, chain, source = op.options_as(Windowed), Chain(op.output), op.input(0)
    if options.padding != "SAME":
        return None
    source = chain.padded(source, [[0, 0], *Window.of(op, source.shape).padding, [0, 0]], mirrored)
    valid = replace(options, padding="VALID")
    chain.add("valid", op.kind, [source, *op.inputs[1:]], op.output.shape, valid)
    return chain.finish()


def _as_dense_on_patches(op: Op) -> list[Op] | None:
    """Windows that tile the image, as at the start of a vision transformer."""
    (batch, height, width, depth), window = op.input(0).shape, Window.of(op, op.input(0).shape)
    (down, across), (rows, columns), weights = window.coarse, window.taps, op.input(1)
    tiles = window.taps == window.strides and (down * rows, across * columns) == (height, width)
    if (
        not tiles
        or window.dilations != (1, 1)
        or is_grouped(op)
        or not _CONVOLUTION.is_constant_in(op)
    ):
        return None
    if weights.trained and not weights.trained.varies_only_along(0):
        return None
    chain = Chain(op.output)
    strips = chain.shaped(op.input(0), batch * down, rows, across, columns * depth)
    patches = chain.shaped(
        chain.transposed(strips, 0, 2, 1, 3), batch, down, across, rows * columns * depth
    )
    flat = weights.derived("flat", lambda values: values.reshape(len(values), -1))
    chain.dense("patches", patches, flat, op.optional_input(2), op.activation)
    return chain.finish()


def _as_short_strides(op: Op) -> list[Op] | None:
    """A long stride as a short one, of whose results only some are kept."""
    options, chain, (batch, *counts, depth) = (
        op.options_as(Windowed),
        Chain(op.output),
        op.output.shape,
    )
    short = [max(step for step in _NPU_STRIDES if stride % step == 0) for stride in options.strides]
    if options.padding != "VALID" or tuple(short) == options.strides:
        return None
    dense = replace(op, options=replace(options, stride_h=short[0], stride_w=short[1]))
    shape = (batch, *Window.of(dense, op.input(0).shape).coarse, depth)
    source: Tensor | None = chain.add("dense", op.kind, op.inputs, shape, dense.options)
    for axis, count in enumerate(counts):
        picks = np.arange(count) * (options.strides[axis] // short[axis])
        source = source and chain.taken(source, axis + 1, picks)
    return chain.finish(source) if source else None


def _as_spread_convolution(op: Op) -> list[Op] | None:
    """TRANSPOSE_CONV as CONV_2D with the filter mirrored, on an input with zeros in between."""
    if not _TRANSPOSED.is_constant_in(op):
        return None
    chain, weights, source = Chain(op.output), op.input(1), op.input(2)
    batch, height, width, depth = source.shape
    window = Window.of(op, op.output.shape)
    down, across = window.strides
    rows = chain.shaped(source, 1, batch * height, width, depth)
    rows = chain.padded(rows, [[0, 0], [0, 0], [0, 0], [0, (across - 1) * depth]])
    rows = chain.shaped(rows, 1, batch * height, width * across, depth)
    rows = chain.padded(rows, [[0, 0], [0, 0], [0, (down - 1) * width * across], [0, 0]])
    spread = chain.shaped(rows, batch, height * down, width * across, depth)
    amounts = []
    for axis, (taps, (cropped, _)) in enumerate(zip(window.taps, window.padding, strict=True), 1):
        before = taps - 1 - cropped
        amounts.append([before, op.output.shape[axis] + taps - 1 - before - spread.shape[axis]])
    whole = chain.padded(spread, [[0, 0], *np.maximum(amounts, 0).tolist(), [0, 0]])
    for axis, (_, after) in enumerate(amounts, 1):
        whole = chain.taken(whole, axis, range(whole.shape[axis] + min(after, 0))) or whole
    mirrored = weights.derived("mirrored", lambda values: values[:, ::-1, ::-1].copy())
    bias = op.optional_input(_TRANSPOSED.bias)
    return chain.finish(convolved(chain, op, whole, mirrored, bias, op.output.shape))


def convolved(
    chain: Chain, op: Op, source: Tensor, weights: Tensor, bias: Tensor | None, shape: Shape
) -> Tensor:
    """A plain CONV_2D with the op's activation."""
    inputs = [source, weights, bias or chain.constant("bias", np.zeros(shape[3]))]
    options = Conv2D(padding="VALID", activation=op.activation)
    return chain.add("filtered", "CONV_2D", inputs, shape, options)


def _as_planar_convolution(op: Op) -> list[Op] | None:
    """CONV_3D as CONV_2D on a batch of frames, each with its neighbours as further channels."""
    source, weights, chain = op.input(0), op.input(1), Chain(op.output)
    if not is_static_float(op) or not weights.is_constant or weights.trained:
        return None
    options, (batch, frames, height, width, depth) = op.options_as(Conv3D), source.shape
    (taps, rows, columns, _, channels), count = weights.shape, op.output.shape[1]
    span = (count - 1) * options.stride_d + 1
    missing = span + (taps - 1) * options.dilation_d - frames
    source = chain.reshape("frames", source, (batch, frames, height * width, depth))
    if options.padding == "SAME" and missing > 0:
        source = chain.padded(
            source, [[0, 0], [missing // 2, missing - missing // 2], [0, 0], [0, 0]]
        )
    shape, parts = (batch, count, *source.shape[2:]), []
    for start in range(0, taps * options.dilation_d, options.dilation_d):
        bounds = [[0, start, 0, 0], [batch, start + span, *shape[2:]], [1, options.stride_d, 1, 1]]
        parts.append(chain.moved("STRIDED_SLICE", source, bounds, shape, StridedSlice()))
    inputs = [
        chain.reshape(
            "planes", chain.joined(parts, 3), (batch * count, height, width, taps * depth)
        ),
        weights.derived(
            "planar", lambda w: w.transpose(4, 1, 2, 0, 3).reshape(channels, rows, columns, -1)
        ),
        op.optional_input(2) or chain.constant("bias", np.zeros(channels)),
    ]
    planar = Conv2D(**{field.name: getattr(options, field.name) for field in fields(Windowed)})
    shape = (batch * count, *op.output.shape[2:])
    return chain.finish(chain.add("planar", "CONV_2D", inputs, shape, planar))


DEFINITIONS = {
    "CONV_2D": OpDef(
        options=Conv2D,
        roles=("fuses", "bulk weights"),
        shape=partial(_shape, axis=0),
        gradient=_gradient,
        filter=_CONVOLUTION,
        integer=IntegerKernel(
            scale="free", int8_version=3, int16_version=4, rescale="product", features=_features
        ),
        fallbacks=(_as_dense_on_patches, as_padded_window, _as_short_strides, as_separate_groups),
    ),
    "DEPTHWISE_CONV_2D": OpDef(
        options=DepthwiseConv2D,
        roles=("fuses",),
        shape=partial(_shape, axis=3),
        gradient=_depthwise_gradient,
        filter=_DEPTHWISE,
        integer=IntegerKernel(
            scale="free",
            int8_version=3,
            int16_version=5,
            rescale="product",
            features=lambda op: [(6, op.input(0).is_float), (7, op.input(1).dtype == "int4")],
        ),
        fallbacks=(as_padded_window, _as_short_strides),
    ),
    "TRANSPOSE_CONV": OpDef(
        options=Conv2D,
        roles=("fuses",),
        shape=lambda op: [tuple(numbers(op, 0))],
        gradient=_transposed_conv,
        filter=_TRANSPOSED,
        integer=IntegerKernel(
            scale="free",
            int16_version=5,
            rescale="product",
            features=lambda op: [(3, bool(op.optional_input(3))), (4, op.activation != "NONE")],
        ),
        fallbacks=(as_cropped_transposition, _as_spread_convolution),
    ),
    "CONV_3D": OpDef(
        options=Conv3D,
        roles=("bulk weights",),
        shape=_volume_shape,
        gradient=None,
        rewrites=(Rewrite(_as_planar_convolution, with_integer_weights),),
        fallbacks=(_as_planar_convolution,),
    ),
    "CONV_3D_TRANSPOSE": OpDef(
        options=Conv3D, shape=lambda op: [tuple(numbers(op, 0))], gradient=None
    ),
}
