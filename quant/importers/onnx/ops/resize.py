"""Resampling: on a regular grid, and at given points."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np

from quant.importers.onnx.builder import Builder
from quant.importers.onnx.node import Converter, Node
from quant.importers.onnx.ops.elementwise import clamp
from quant.importers.onnx.ops.windows import as_image, from_image
from quant.importers.onnx.refusals import Unsupported
from quant.ir.graph import Tensor
from quant.ir.grid import Array, along

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}
_TOLERANCE = 1e-3  # of a pixel: float32 positions in an image of some thousands


@dataclass(frozen=True)
class _Axis:
    """An axis that goes from `old` values to `new`. Positions are float32, as in onnxruntime."""

    old: int
    new: int
    scale: np.float32

    def positions(self, mode: str) -> Array:
        places = np.arange(self.new, dtype=np.float32)
        centred: Array = (places + 0.5) / self.scale - 0.5
        match mode:
            case "half_pixel":
                return centred
            case "pytorch_half_pixel":
                return centred * (self.new > 1)
            case "half_pixel_symmetric":
                return centred + self.old / 2 * (1 - self.new / (self.scale * self.old))
            case "tf_half_pixel_for_nn":
                return centred + 0.5
            case "asymmetric":
                return places / self.scale
            case "align_corners" if abs(self.old * self.scale - self.new) < _TOLERANCE:
                return places * (self.old - 1) / max(self.new - 1, 1)
            case "align_corners":
                raise Unsupported(
                    "with align_corners and a scale that gives no whole size, which onnxruntime "
                    "and the standard read differently (export it with a size)"
                )
        raise Unsupported(f"with the mode {mode}")

    def kernel_places(self, nearest: bool, align_corners: bool, half_pixel_centers: bool) -> Array:
        """Where TFLite's kernels read (resize_bilinear.h, resize_nearest_neighbor.h)."""
        corners = align_corners and self.new > 1
        step = np.float32(self.old - corners) / np.float32(self.new - corners)
        places = (np.arange(self.new, dtype=np.float32) + half_pixel_centers / 2) * step
        places = (
            np.floor(places + align_corners / 2) if nearest else places - half_pixel_centers / 2
        )
        return np.clip(places, 0, self.old - 1)


def _axes(node: Node) -> list[_Axis]:
    shape = node.x.shape
    axes = node.axes() or range(len(shape))
    sizes, scales = node.numbers("sizes"), np.ones(len(shape), np.float32)
    news = np.array(shape)
    if not sizes:
        scales[axes] = node.numbers("scales")
        news = (scales * news.astype(np.float32)).astype(np.int64)
    elif (policy := node.attribute("keep_aspect_ratio_policy", "stretch")) == "stretch":
        scales[axes], news[axes] = sizes / news[axes], sizes
    else:
        scales[axes] = (min if policy == "not_larger" else max)(sizes / news[axes])
        news = np.floor(scales * news + 0.5).astype(np.int64)
    return [_Axis(*row) for row in zip(shape, news.tolist(), scales, strict=True)]


def _resize(g: Builder, node: Node) -> Tensor:
    x, axes, mode = node.x, _axes(node), node.attribute("mode")
    transform = node.attribute("coordinate_transformation_mode", "asymmetric")
    positions = [
        np.arange(axis.old) if axis.scale == 1 else axis.positions(transform) for axis in axes
    ]
    if mode == "nearest":
        positions = list(map(_ROUNDINGS[node.attribute("nearest_mode", "floor")], positions))
    elif not x.is_float or node.types[0] != "float32":
        raise Unsupported(f"that interpolates {node.dtype}")
    places = [np.clip(at, 0, axis.old - 1) for at, axis in zip(positions, axes, strict=True)]
    smooths = node.attribute("antialias") and any(axis.scale < 1 for axis in axes)
    if mode != "cubic" and not smooths and (image := _by_kernel(g, x, axes, places, mode)):
        return image
    for index, axis in enumerate(axes):
        if mode == "nearest":
            x = g.take(x, places[index].astype(np.int64), index)
        elif axis.scale != 1:
            taps = zip(*_taps(node, axis, positions[index]), strict=True)
            terms = [g.mul(g.take(x, at, index), along(w, index, len(axes))) for at, w in taps]
            x = reduce(g.add, terms)
    return x


def _by_kernel(
    g: Builder, x: Tensor, axes: list[_Axis], places: list[Array], mode: str
) -> Tensor | None:
    """The result of a TFLite op that reads at the same places, if there is one."""
    changed = {index for index, axis in enumerate(axes) if axis.scale != 1}
    channels = next((index for index in (1, len(axes) - 1) if index not in changed), None)
    if not x.is_float or len(axes) not in (3, 4) or not changed or 0 in changed or not channels:
        return None
    spatial = [index for index in range(1, len(axes)) if index != channels]
    for corners, centres in ((False, True), (False, False), (True, False)):
        found = (axes[i].kernel_places(mode == "nearest", corners, centres) for i in spatial)
        if all(
            np.allclose(at, places[i], 0, _TOLERANCE) for at, i in zip(found, spatial, strict=True)
        ):
            image = as_image(g, g.move_axis(x, channels, 1))
            sides = [1, *(axes[index].new for index in spatial)][-2:]
            image = g.op(
                "RESIZE_NEAREST_NEIGHBOR" if mode == "nearest" else "RESIZE_BILINEAR",
                [image, sides],
                (image.shape[0], *sides, image.shape[3]),
                align_corners=corners,
                half_pixel_centers=centres,
            )
            return g.move_axis(from_image(g, image, len(axes)), 1, channels)
    return None


def _taps(node: Node, axis: _Axis, positions: Array) -> tuple[Array, Array]:
    """Indices and weights, with a row for each tap of the filter."""
    cubic = node.attribute("mode") == "cubic"
    stretch = min(float(axis.scale), 1) if node.attribute("antialias") else 1
    reach = int(np.ceil((1 + cubic) / stretch))
    indices = np.floor(positions).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(indices - positions.astype(np.float64)) * stretch
    weights = np.maximum(1 - distance, 0)
    if cubic:  # Keys, "Cubic convolution interpolation for digital image processing"
        a = node.attribute("cubic_coeff_a")
        near, far = (
            np.polyval([a + 2, -a - 3, 0, 1], distance),
            a * np.polyval([1, -5, 8, -4], distance),
        )
        weights = np.where(distance < 1, near, np.where(distance < 2, far, 0))
    if node.attribute("exclude_outside"):
        weights *= (indices >= 0) & (indices < axis.old)
    used = weights.any(axis=1)
    return np.clip(indices, 0, axis.old - 1)[used], (weights / weights.sum(axis=0))[used]


def _grid_sample(g: Builder, node: Node) -> Tensor:
    x, grid = node.tensors
    mode, padding = node.attribute("mode"), node.attribute("padding_mode")
    if "cubic" in mode or padding == "reflection":
        raise Unsupported(f"with the mode {mode} and {padding} padding")
    batch, channels, *sides = x.shape
    border = int(padding == "zeros")  # a frame of zeros stands for all that is outside
    framed = g.pad(g.move_axis(x, 1, -1), [(0, 0), *[(border, border)] * len(sides), (0, 0)])
    coordinates = g.split(g.reshape(grid, (batch, -1, len(sides))), [1] * len(sides), 2)
    choices = []
    for axis, (size, unit) in enumerate(zip(sides, coordinates[::-1], strict=True)):
        at = g.add(g.mul(unit, (size - node.attribute("align_corners")) / 2), (size - 1) / 2)
        stride = int(np.prod(framed.shape[axis + 2 : -1]))
        taps = _neighbours(g, clamp(g, at, -border, size - 1 + border), mode == "nearest")
        last = size - 1 + 2 * border
        choices.append([(g.mul(clamp(g, g.add(i, border), 0, last), stride), w) for i, w in taps])
    rows = g.reshape(framed, (-1, channels))
    starts = g.constant(np.arange(batch).reshape(-1, 1, 1) * (rows.shape[0] // batch), "int32")
    terms = []
    for corner in product(*choices):
        places = reduce(g.add, (index for index, _ in corner), starts)
        values = g.gather(rows, g.reshape(places, (batch, -1)), 0)
        terms.append(g.mul(values, reduce(g.mul, (weight for _, weight in corner))))
    return g.move_axis(g.reshape(reduce(g.add, terms), (*grid.shape[:-1], channels)), -1, 1)


def _neighbours(g: Builder, at: Tensor, nearest: bool) -> list[tuple[Tensor, Tensor]]:
    """The indices on both sides of each position, with their weights."""
    whole = g.apply("ROUND" if nearest else "FLOOR", at)
    index = g.cast(whole, "int32")
    if nearest:
        return [(index, g.constant(1))]
    share = g.sub(at, whole)
    return [(index, g.sub(1, share)), (g.add(index, 1), share)]


CONVERTERS = {
    "GridSample": Converter(_grid_sample, floats=True, folds=False),
    "Resize": Converter(_resize, folds=False, moves=True),
}
