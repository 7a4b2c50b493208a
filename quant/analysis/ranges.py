"""What calibration tells the planner."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from quant.ir.graph import Tensor
from quant.ir.grid import EVERYTHING, Range, clip_range

# Picks the range for tensors that share a grid of so many steps, given the one that covers them.
RangeChooser = Callable[[list[Tensor], Range, int], Range]


_WIDEST = 1e30  # a wider span comes from a stand-in for infinity, such as float32's lowest


def hull(*spans: Range) -> Range:
    return min(low for low, _ in spans), max(high for _, high in spans)


def fits_a_grid(span: Range) -> bool:
    """False also for one that is infinite or not a number."""
    return abs(span[1] - span[0]) < _WIDEST


@dataclass
class Ranges:
    """What calibration found. `spans` are already clipped to what is `visible`."""

    spans: Mapping[Tensor, Range] = field(default_factory=dict)
    visible: Mapping[Tensor, Range] = field(default_factory=dict)
    choose: RangeChooser | None = None
    fed_back: Mapping[Tensor, Tensor] = field(default_factory=dict)  # inputs, by their outputs

    def of(self, tensor: Tensor) -> Range | None:
        if tensor.is_constant and tensor.size:
            span = float(tensor.values.min()), float(tensor.values.max())
            return clip_range(span, self.visible.get(tensor, EVERYTHING))
        return self.spans.get(tensor)
