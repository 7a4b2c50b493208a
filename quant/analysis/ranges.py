"""What calibration tells the planner."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from quant.ir.graph import Tensor
from quant.ir.grid import EVERYTHING, Range, clip_range

# Picks the range for tensors that share a grid of so many steps, given the one that covers them.
RangeChooser = Callable[[list[Tensor], Range, int], Range]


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
