"""Pools and resizes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from quant.ir.graph import Op, Shape
from quant.ir.grid import Array
from quant.ir.options import Activation, DepthwiseConv2D, Pool2D, Reducer, Resize
from quant.ir.window import Window
from quant.ops.chain import Chain, picking
from quant.ops.common import at, in_integers, moving, numbers, same_channels
from quant.ops.convolution import as_padded_window
from quant.ops.definition import Domain, IntegerKernel, OpDef, Rewrite

_MAX_AVERAGING_TAPS = 64  # 8x8, which is also the most that an NPU's depthwise filter takes at once


def _pool_shape(op: Op) -> list[Shape]:
    batch, _, _, depth = source = op.input(0).shape
    return [(batch, *Window.of(op, source).coarse, depth)]


def _resize_shape(op: Op) -> list[Shape]:
    return [(op.input(0).shape[0], *numbers(op, 1), op.input(0).shape[3])]


def _max_gradient(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    result, left = np.zeros_like(xs[0]), g.copy()  # of equal maxima, the first takes the gradient
    for _, _, fine, coarse in Window.of(op, xs[0].shape, g.shape).overlaps():
        claimed = left[coarse] * (xs[0][fine] == y[coarse])
        result[fine] += claimed
        left[coarse] -= claimed
    return [result]


def _average_gradient(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    window, result = Window.of(op, xs[0].shape, g.shape), np.zeros_like(xs[0])
    for _, _, fine, coarse in window.overlaps():
        result[fine] += g[coarse] / prod(window.taps)
    return [result]


def _resize(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    for axis in (1, 2):
        old, new = xs[0].shape[axis], g.shape[axis]
        centres = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
        shares = np.maximum(1 - np.abs(np.arange(old)[:, None] - centres), 0).astype(np.float32)
        g = np.moveaxis(np.tensordot(shares, g, (1, axis)), 0, axis)
    return [g]


def _averaging_filter(pool: Pool2D, activation: Activation) -> DepthwiseConv2D:
    return DepthwiseConv2D(
        padding=pool.padding, stride_h=pool.stride_h, stride_w=pool.stride_w, activation=activation
    )


def _as_free_average(op: Op) -> list[Op] | None:
    """An average pool must keep its input's wide grid. MEAN and a depthwise filter need not."""
    source, chain = op.input(0), Chain(op.output)
    if not op.output.is_float or not source.is_static:
        return None
    window = Window.of(op, source.shape, op.output.shape)
    if window.is_padded:
        return None  # windows at the border average fewer values
    if window.taps == window.fine and op.activation == "NONE":
        axes = chain.constant("axes", [1, 2], "int32")
        return [Op("MEAN", [source, axes], op.outputs, Reducer(keep_dims=True))]
    if prod(window.taps) > _MAX_AVERAGING_TAPS:
        return None
    channels = source.shape[3]
    weights = chain.constant("mean", np.full((1, *window.taps, channels), 1 / prod(window.taps)))
    options = _averaging_filter(replace(op.options_as(Pool2D), padding="VALID"), op.activation)
    bias = chain.constant("zero", np.zeros(channels))
    return [Op("DEPTHWISE_CONV_2D", [source, weights, bias], op.outputs, options)]


def _as_corrected_sum(op: Op) -> list[Op] | None:
    """A padded average as a filter of ones, divided by the number of real values in each window."""
    chain, source, pool = Chain(op.output), op.input(0), op.options_as(Pool2D)
    if pool.padding != "SAME":
        return None
    window, depth = Window.of(op, source.shape), source.shape[3]
    inputs = [source, chain.constant("ones", np.ones((1, *window.taps, depth)))]
    inputs.append(chain.constant("zero", np.zeros(depth)))
    options = _averaging_filter(pool, "NONE")
    total = chain.add("total", "DEPTHWISE_CONV_2D", inputs, op.output.shape, options)
    windows = sliding_window_view(np.pad(np.ones(window.fine), window.padding), window.taps)
    counts = windows[:: pool.stride_h, :: pool.stride_w].sum(axis=(2, 3))
    shares = chain.constant("shares", 1 / counts[..., None])
    chain.apply("MUL", total, shares, activation=op.activation)
    return chain.finish()


def _source_positions(op: Op, axis: int) -> tuple[int, Array]:
    """The input's side, and where in it each output row or column lies."""
    old, new, options = op.input(0).shape[axis], op.output.shape[axis], op.options_as(Resize)
    corners = options.align_corners and new > 1
    scale = np.float32(old - corners) / np.float32(new - corners)  # as the kernels round it
    return old, (
        np.arange(new, dtype=np.float32) + np.float32(options.half_pixel_centers / 2)
    ) * scale


def _as_nearest_slices(op: Op) -> list[Op] | None:
    if not op.input(1).is_constant:
        return None
    places = {axis: _source_positions(op, axis) for axis in (1, 2)}
    nudge = np.float32(op.options_as(Resize).align_corners / 2)
    picks = {
        axis: np.minimum(at + nudge, old - 1).astype(int) for axis, (old, at) in places.items()
    }
    return picking(op, picks)


def _as_interpolating_products(op: Op) -> list[Op]:
    """A bilinear resize by any factor is a matrix along the height, and one along the width."""
    chain = Chain(op.output)
    tensor = chain.transposed(op.input(0), 0, 3, 1, 2)
    for axis, order in ((2, (0, 1, 3, 2)), (1, (0, 3, 2, 1))):
        size, places = _source_positions(op, axis)
        places = np.clip(places - op.options_as(Resize).half_pixel_centers / 2, 0, size - 1)
        matrix = np.maximum(1 - np.abs(places[:, None] - np.arange(size)), 0)
        tensor = chain.dense(f"axis{axis}", tensor, chain.constant(f"shares{axis}", matrix))
        tensor = chain.transposed(tensor, *order)
    return chain.finish()


_pool = partial(OpDef, options=Pool2D, shape=_pool_shape)
_resizing = partial(
    OpDef,
    options=Resize,
    shape=_resize_shape,
    channels=same_channels,
    domain=at(1, lambda op: Domain(sizes=op.output.shape[1:3])),
)

DEFINITIONS = {
    "AVERAGE_POOL_2D": _pool(
        gradient=_average_gradient,
        integer=IntegerKernel(scale="same", int16_version=3),
        channels=same_channels,
        rewrites=(Rewrite(_as_free_average, in_integers),),
        fallbacks=(_as_corrected_sum,),
    ),
    "MAX_POOL_2D": _pool(
        gradient=_max_gradient,
        integer=moving(int16_version=3),
        channels=same_channels,
        # Mirrored values lie in the same window, so they change no maximum.
        fallbacks=(partial(as_padded_window, mirrored=True),),
    ),
    "L2_POOL_2D": _pool(gradient=None),
    "RESIZE_BILINEAR": _resizing(
        gradient=_resize,
        integer=IntegerKernel(scale="same", int16_version=4),
        fallbacks=(_as_interpolating_products,),
    ),
    "RESIZE_NEAREST_NEIGHBOR": _resizing(
        gradient="by position", integer=moving(int16_version=4), fallbacks=(_as_nearest_slices,)
    ),
}
