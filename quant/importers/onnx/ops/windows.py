"""The geometry that convolutions and pools share."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from quant.importers.onnx.builder import Builder
from quant.importers.onnx.node import Node
from quant.ir.graph import Tensor
from quant.ir.grid import Array


@dataclass(frozen=True)
class Window:
    """A window's way along one axis of `size` values, which are padded `before` and `after`."""

    size: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        """With `ceil_mode` the last window may overhang, but not start in the padding."""
        room = self.before + self.size + self.after - self.span
        count = (-(-room // self.stride) if self.ceil_mode else room // self.stride) + 1
        if count < 1:
            raise ValueError(f"a window of {self.span} does not fit in {self.size} values")
        return count - (self.ceil_mode and (count - 1) * self.stride >= self.before + self.size)

    @property
    def padding(self) -> tuple[int, int]:
        """The padding that windows reach."""
        end = (self.count - 1) * self.stride + self.span
        return self.before, max(end - self.before - self.size, 0)

    @property
    def is_same(self) -> bool:
        """Whether TFLite's SAME padding gives these windows."""
        same = self.same("SAME_UPPER")
        return (same.before, same.count) == (self.before, self.count)

    @property
    def indices(self) -> Array:
        """A row for each window. Those outside 0..size - 1 lie in the padding."""
        starts = np.arange(self.count) * self.stride - self.before
        return starts[:, None] + np.arange(self.taps) * self.dilation

    def same(self, auto_pad: str) -> Window:
        total = max((-(-self.size // self.stride) - 1) * self.stride + self.span - self.size, 0)
        before = (total + (auto_pad == "SAME_LOWER")) // 2
        return replace(self, before=before, after=total - before, ceil_mode=False)


def windows_of(node: Node, x: Tensor, kernel: tuple[int, ...]) -> list[Window]:
    """One for each axis after the channels."""
    rank, auto_pad = len(kernel), node.attribute("auto_pad", "NOTSET")
    pads = node.attribute("pads", [0] * 2 * rank) if auto_pad == "NOTSET" else [0] * 2 * rank
    steps = (node.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    rows = zip(x.shape[2:], kernel, *steps, pads[:rank], pads[rank:], strict=True)
    windows = [replace(Window(*row), ceil_mode=bool(node.attribute("ceil_mode"))) for row in rows]
    return [window.same(auto_pad) for window in windows] if "SAME" in auto_pad else windows


def tap_indices(by_axis: list[Array]) -> tuple[Array, ...]:
    """From each axis's `indices`: for each axis, those of every window over all axes together."""
    counts, taps = zip(*(indices.shape for indices in by_axis), strict=True)
    windows, within = (np.indices(sizes).reshape(len(sizes), -1) for sizes in (counts, taps))
    return tuple(a[w[:, None], t] for a, w, t in zip(by_axis, windows, within, strict=True))


def as_image(g: Builder, x: Tensor) -> Tensor:
    """With channels last. A signal becomes an image of one row."""
    x = g.move_axis(x, 1, -1)
    return g.reshape(x, (x.shape[0], 1, *x.shape[1:])) if len(x.shape) == 3 else x


def from_image(g: Builder, image: Tensor, rank: int) -> Tensor:
    """Undoes `as_image`."""
    if rank == 3:
        image = g.reshape(image, (image.shape[0], *image.shape[2:]))
    return g.move_axis(image, -1, 1)


def planar(windows: list[Window]) -> list[Window]:
    """The windows for the result of `as_image`."""
    return [Window(), *windows] if len(windows) == 1 else windows
