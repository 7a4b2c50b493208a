"""Room above the observed extremes, for tensors of which calibration saw few values.

Effort `fast` keeps only each tensor's peak and its mean peak, and measures no effect on the
outputs. That is too little for the `Tail` of each channel that the other efforts fit.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from quant.analysis.extremes import Extremes
from quant.ir.graph import Model, Tensor
from quant.ir.grid import EVERYTHING, Range, clip_range
from quant.ops.roles import clamp_of, rounds, scale_rule, softmax_inputs

_ROUNDING = 12 * 255**2  # a range's square over its rounding error
_THINNING = 0.6  # real tails fall faster than exponentially


def with_headroom(
    model: Model, extremes: Mapping[Tensor, Extremes], visible: Mapping[Tensor, Range]
) -> dict[Tensor, Range]:
    """The spans that grow. The next sample beats all earlier ones once in so many as there were."""
    clamps = {tensor: EVERYTHING for entry in model.entries() for tensor in entry.subgraph.inputs}
    for op in model.ops():
        if rounds(op) and scale_rule(op) == "free":
            clamps |= dict.fromkeys(op.outputs, clamp_of(op))
    spans = {}
    for tensor in (clamps.keys() & extremes.keys()) - softmax_inputs(model.ops()):
        seen, limits = extremes[tensor], clip_range(visible.get(tensor, EVERYTHING), clamps[tensor])
        low, high = seen.range
        below = _room(seen.mean_low - low, high - low, seen.samples, tensor.size) * (low < 0)
        above = _room(high - seen.mean_high, high - low, seen.samples, tensor.size) * (high > 0)
        if below or above:
            spans[tensor] = clip_range((low - below, high + above), limits)
    return spans


def _room(excess: float, width: float, samples: int, size: int) -> float:
    """Where more room saves as much clipping as it costs in rounding, for exponential tails."""
    if samples < 10 or not 0 < excess < math.inf or not math.isfinite(width):
        return 0.0
    spread = excess / math.log(samples)
    return _THINNING * spread * max(math.log(_ROUNDING * spread / (samples * size * width)), 0)
