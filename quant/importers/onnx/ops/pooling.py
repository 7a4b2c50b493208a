"""Pools over windows, and over whole images."""

from __future__ import annotations

from functools import partial, reduce
from math import prod

import numpy as np

from quant.importers.onnx.builder import Builder
from quant.importers.onnx.node import Converter, Node
from quant.importers.onnx.ops.windows import (
    Window,
    as_image,
    from_image,
    planar,
    tap_indices,
    windows_of,
)
from quant.importers.onnx.refusals import Unsupported
from quant.ir.graph import Tensor
from quant.ir.grid import Array, along

_KEEPING_SIGN = ("TRANSPOSE", "RESHAPE", "FAKE_QUANT", "MAX_POOL_2D", "PAD")


def _pooled(g: Builder, kind: str, image: Tensor, windows: list[Window], same: bool) -> Tensor:
    rows, columns = windows
    return g.op(
        kind,
        [image],
        (image.shape[0], rows.count, columns.count, image.shape[3]),
        padding="SAME" if same else "VALID",
        stride_h=rows.stride,
        stride_w=columns.stride,
        filter_height=rows.taps,
        filter_width=columns.taps,
    )


def _has_kernel(x: Tensor, windows: list[Window]) -> bool:
    return x.is_float and len(windows) <= 2 and all(window.dilation == 1 for window in windows)


def _amounts(windows: list[Window]) -> list[tuple[int, int]]:
    return [(0, 0), *(window.padding for window in windows), (0, 0)]


def _is_unsigned(g: Builder, x: Tensor) -> bool:
    marker = g.producers.get(x)
    if marker and marker.trained_grid and not marker.trained_grid.low.any():
        return True
    maker = g.producers.get(g.origin(x, *_KEEPING_SIGN))
    return maker is not None and maker.kind in ("RELU", "RELU6", "RELU_0_TO_1", "LOGISTIC")


def _max_pool(g: Builder, node: Node) -> list[Tensor]:
    x, windows = node.x, windows_of(node, node.x, tuple(node.attribute("kernel_shape")))
    if not node.wants(1):
        return [_maxima(g, x, windows)]
    sides, maxima = x.shape[2:], _maxima(g, x, windows)
    taps = tap_indices([_unpadded(window) for window in windows])
    values = g.take(g.reshape(x, (-1, prod(sides))), np.ravel_multi_index(taps, sides), 1)
    best = g.op("ARG_MAX", [values, 2], values.shape[:2], "int32", output_type="int32")
    # Indices count through the whole tensor, and through an image by columns if so asked.
    places = np.ravel_multi_index(
        taps, sides, order="F" if node.attribute("storage_order") else "C"
    )
    chosen = g.add(best, np.arange(0, places.size, places.shape[1]))
    found = g.gather(g.constant(places.ravel(), "int32"), chosen, 0)
    return [
        maxima,
        g.reshape(g.add(found, np.arange(0, x.size, prod(sides))[:, None]), maxima.shape),
    ]


def _unpadded(window: Window) -> Array:
    """The window's indices, with one of its real values in place of any padding."""
    inside = _inside(window, 0, 0)
    first = np.take_along_axis(window.indices, inside.argmax(axis=1)[:, None], 1)
    return np.where(inside, window.indices, first)


def _maxima(g: Builder, x: Tensor, windows: list[Window]) -> Tensor:
    if not _has_kernel(x, windows):
        for axis, window in enumerate(windows, 2):
            taps = [g.take(x, at, axis) for at in _unpadded(window).T]
            x = reduce(partial(g.apply, "MAXIMUM"), taps)
        return x
    image, windows = as_image(g, x), planar(windows)
    same = np.any(_amounts(windows)) and all(window.is_same for window in windows)
    # Padding with the lowest float would leave no range to quantize. Copies of the edge are as
    # sure not to win, and so are zeros among values that cannot be negative.
    if not same and _is_unsigned(g, x):
        image = g.pad(image, _amounts(windows))
    elif not same:
        for axis, window in enumerate(windows, 1):
            edges = [g.slice(image, {axis: range(at, at + 1)}) for at in (0, window.size - 1)]
            before, after = window.padding
            image = g.concat([*[edges[0]] * before, image, *[edges[1]] * after], axis)
    return from_image(g, _pooled(g, "MAX_POOL_2D", image, windows, bool(same)), len(x.shape))


def _inside(window: Window, before: int, after: int) -> Array:
    return (window.indices >= -before) & (window.indices < window.size + after)


def _summed(g: Builder, x: Tensor, windows: list[Window], gains: list[Array]) -> Tensor:
    """The windows' sums, times a gain for each row and each column."""
    rank = len(x.shape)
    if not _has_kernel(x, windows):
        for axis, (window, gain) in enumerate(zip(windows, gains, strict=True), 2):
            x = g.pad(x, [window.padding if other == axis else (0, 0) for other in range(rank)])
            taps = [g.take(x, at + window.before, axis) for at in window.indices.T]
            x = g.mul(reduce(g.add, taps), along(gain, axis, rank))
        return x
    pairs = enumerate(zip(windows, gains, strict=True), 2)
    factors = reduce(np.multiply, (along(w.taps * gain, axis, rank) for axis, (w, gain) in pairs))
    padded = g.pad(as_image(g, x), _amounts(planar(windows)))
    means = from_image(g, _pooled(g, "AVERAGE_POOL_2D", padded, planar(windows), False), rank)
    return g.mul(means, factors)


def average_pool(g: Builder, node: Node) -> Tensor:
    x, windows = node.x, windows_of(node, node.x, tuple(node.attribute("kernel_shape")))
    pads_count = node.attribute("count_include_pad") and any(w.before or w.after for w in windows)
    dilates = any(window.dilation > 1 for window in windows)
    if dilates and node.attribute("count_include_pad") and node.attribute("ceil_mode"):
        raise Unsupported(
            "with dilations, ceil_mode and count_include_pad, which onnxruntime and the standard "
            "read differently"
        )
    same = np.any(_amounts(windows)) and all(window.is_same for window in windows)
    if same and _has_kernel(x, windows) and not pads_count:
        image = _pooled(g, "AVERAGE_POOL_2D", as_image(g, x), planar(windows), True)
        return from_image(g, image, len(x.shape))
    counted = [_inside(w, w.before, w.after) if pads_count else _inside(w, 0, 0) for w in windows]
    return _summed(g, x, windows, [1 / np.maximum(inside.sum(axis=1), 1) for inside in counted])


def _norm_pool(g: Builder, node: Node) -> Tensor:
    order, x = node.attribute("p"), node.x
    powers = g.apply("POW", g.apply("ABS", x), order)
    if node.kind == "GlobalLpPool":
        return g.apply("POW", g.reduce("SUM", powers, range(2, len(x.shape))), 1 / order)
    windows = windows_of(node, x, tuple(node.attribute("kernel_shape")))
    return g.apply("POW", _summed(g, powers, windows, [np.ones(1)] * len(windows)), 1 / order)


def global_pool(kind: str, g: Builder, node: Node) -> Tensor:
    return g.reduce(kind, node.x, range(2, len(node.x.shape)))


CONVERTERS = {
    "AveragePool": Converter(average_pool, floats=True, folds=False),
    "GlobalAveragePool": Converter(partial(global_pool, "MEAN"), floats=True),
    "GlobalLpPool": Converter(_norm_pool, floats=True),
    "GlobalMaxPool": Converter(partial(global_pool, "REDUCE_MAX"), floats=True),
    "LpPool": Converter(_norm_pool, floats=True, folds=False),
    "MaxPool": Converter(_max_pool, folds=False, moves=True),
}
