"""Convolutions, and their transposes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from quant.importers.onnx.builder import Builder
from quant.importers.onnx.node import Converter, Node
from quant.importers.onnx.ops.windows import Window, as_image, from_image, planar, windows_of
from quant.importers.onnx.refusals import Unsupported
from quant.ir.graph import Tensor


def convolve(
    g: Builder, x: Tensor, weights: Tensor, bias: Tensor | None, windows: list[Window]
) -> Tensor:
    """All in ONNX's layouts. The weights' shape tells the number of groups."""
    if len(windows) > 3:
        raise Unsupported(f"with {len(windows)} spatial axes")
    channels, groups = weights.shape[0], x.shape[1] // weights.shape[1]
    bias = bias or g.constant(np.zeros(channels))
    if x.shape[1] % weights.shape[1] or channels % groups or bias.shape != (channels,):
        raise ValueError("its channels, its filter and its bias do not match")
    if len(windows) == 3 and groups > 1:  # CONV_3D has no groups
        operands = ((x, 1), (weights, 0), (bias, 0))
        parts = [g.split(t, [t.shape[axis] // groups] * groups, axis) for t, axis in operands]
        return g.concat([convolve(g, a, b, c, windows) for a, b, c in zip(*parts, strict=True)], 1)

    image, filter, windows = as_image(g, x), as_image(g, weights), planar(windows)
    amounts = [(0, 0), *(window.padding for window in windows), (0, 0)]
    same = np.any(amounts) and all(window.is_same for window in windows)
    fields: dict[str, Any] = {"padding": "SAME" if same else "VALID"}
    for side, window in zip("whd", windows[::-1], strict=False):
        fields |= {f"stride_{side}": window.stride, f"dilation_{side}": window.dilation}
    kind = "CONV_2D"
    if len(windows) == 3:
        kind, filter = "CONV_3D", g.move_axis(filter, 0, -1)
    elif groups == x.shape[1] > 1:
        kind, filter = "DEPTHWISE_CONV_2D", g.transpose(filter, (3, 1, 2, 0))
        fields["depth_multiplier"] = channels // groups
    inputs = [image if same else g.pad(image, amounts), filter, bias]
    shape = (x.shape[0], *(window.count for window in windows), channels)
    return from_image(g, g.op(kind, inputs, shape, **fields), len(x.shape))


def convolution(g: Builder, node: Node) -> Tensor:
    x, weights = node.x, node.input(1)
    if x.shape[1] != weights.shape[1] * node.attribute("group"):
        raise ValueError(f"its filter takes {weights.shape[1] * node.attribute('group')} channels")
    return convolve(g, x, weights, node.optional(2), windows_of(node, x, weights.shape[2:]))


def _kept_ranges(node: Node, windows: list[Window]) -> list[range]:
    """Which places of the full result a transposed convolution keeps. They may overhang it."""
    rank, auto_pad = len(windows), node.attribute("auto_pad")
    extras, sizes = node.attribute("output_padding", [0] * rank), node.attribute("output_shape")
    ranges = []
    for axis, (window, extra) in enumerate(zip(windows, extras, strict=True)):
        full = (window.size - 1) * window.stride + window.span + extra
        if sizes or "SAME" in auto_pad:
            size = sizes[axis - rank] if sizes else window.size * window.stride
            start = (max(full - size, 0) + (auto_pad != "SAME_UPPER")) // 2
            ranges.append(range(start, start + size))
        else:
            ranges.append(range(window.before, full - window.after))
    return ranges


def _transposed(g: Builder, node: Node) -> Tensor:
    x, weights, bias = node.x, node.input(1), node.optional(2)
    windows = windows_of(node, x, weights.shape[2:])
    kept = _kept_ranges(node, windows)
    # The kernel takes a result up to a stride beyond the full one, as output_padding makes it.
    fits = all(
        w.dilation == 1 and at.stop < w.size * w.stride + w.taps
        for w, at in zip(windows, kept, strict=True)
    )
    if node.attribute("group") > 1 or len(windows) > 2 or not fits:
        return _as_convolution(g, node, windows, kept)
    pairs = list(zip(planar(windows), [range(1), *kept][-2:], strict=True))
    same = all(
        (len(at), at.start) == (w.size * w.stride, max(w.taps - w.stride, 0) // 2)
        for w, at in pairs
    )
    sides = [len(at) if same else max(at.stop, (w.size - 1) * w.stride + w.taps) for w, at in pairs]
    shape = (x.shape[0], *sides, weights.shape[1])
    filter = as_image(g, g.move_axis(weights, 1, 0))
    image = g.op(
        "TRANSPOSE_CONV",
        [shape, filter, as_image(g, x), bias or g.constant(np.zeros(shape[-1]))],
        shape,
        padding="SAME" if same else "VALID",
        stride_h=pairs[0][0].stride,
        stride_w=pairs[1][0].stride,
    )
    image = image if same else g.slice(image, {1: pairs[0][1], 2: pairs[1][1]})
    return from_image(g, image, len(x.shape))


def _as_convolution(g: Builder, node: Node, windows: list[Window], kept: list[range]) -> Tensor:
    """TRANSPOSE_CONV has no groups, dilation or depth. So zeros go between the input's values."""
    x, weights, groups = node.x, node.input(1), node.attribute("group")
    kernel, plain = weights.shape[2:], []
    for axis, (window, at) in enumerate(zip(windows, kept, strict=True), 2):
        places = np.arange(at.start - window.span + 1, at.stop)
        real = (
            (places % window.stride == 0) & (places >= 0) & (places < window.size * window.stride)
        )
        x = g.pad(x, [(0, int(other == axis)) for other in range(len(x.shape))])
        x = g.take(x, np.where(real, places // window.stride, window.size), axis)
        plain.append(replace(window, size=len(places), stride=1, before=0, after=0))
        weights = g.slice(weights, {axis: range(window.taps)[::-1]})
    grouped = g.reshape(weights, (groups, -1, weights.shape[1], int(np.prod(kernel))))
    filter = g.reshape(g.move_axis(grouped, 2, 1), (-1, grouped.shape[1], *kernel))
    return convolve(g, x, filter, node.optional(2), plain)


CONVERTERS = {
    "Conv": Converter(convolution, floats=True, folds=False),
    "ConvTranspose": Converter(_transposed, floats=True, folds=False),
}
