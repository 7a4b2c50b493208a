"""Equalization for effort `fast`: from ranges alone, and only where one channel dwarfs the rest."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from quant.analysis.extremes import Extremes
from quant.ir.graph import Model, Tensor
from quant.ir.grid import EVERYTHING, Array, Range
from quant.methods.equalize.channels import PINNED, Channels
from quant.methods.equalize.solver import absorbed, free_channels
from quant.ops.roles import clamp_of, filter_layout

_DOMINANT = 16.0  # times the median channel's range
_MAX_FACTOR = 256.0
_FILL = 0.5  # new samples may well exceed a weak channel's range


def even_out(
    model: Model, extremes: Mapping[Tensor, Extremes], visible: Mapping[Tensor, Range]
) -> tuple[Model, dict[Tensor, Array], dict[Tensor, Range]]:
    """The scaled model, the factors, and the new spans of the tensors that changed."""
    ends = {
        tensor: np.clip([seen.lows[0], seen.highs[0]], *visible.get(tensor, EVERYTHING))
        for tensor, seen in extremes.items()
    }
    widths = {t: np.maximum(high, 0) - np.minimum(low, 0) for t, (low, high) in ends.items()}
    dominated = {tensor for tensor, width in widths.items() if _is_dominated(width)}
    if not dominated:
        return model, {}, {}
    graphs = free_channels(model)
    factors: dict[Tensor, Array] = {}
    for channels in graphs:
        for group in channels.groups():
            if not dominated.isdisjoint(group) and all(tensor in widths for tensor in group):
                factors |= _factors(channels, group, widths)
    spans = {
        t: (float((ends[t][0] * f).min()), float((ends[t][1] * f).max()))
        for t, f in factors.items()
    }
    return absorbed(model, graphs, factors), factors, spans


def _is_dominated(widths: Array) -> bool:
    live = np.sort(widths[widths > 0])
    return len(live) > 2 and _DOMINANT * live[len(live) // 2] < live[-1] < np.inf


def _factors(
    channels: Channels, group: list[Tensor], widths: Mapping[Tensor, Array]
) -> dict[Tensor, Array]:
    if any(clamp_of(channels.producers[tensor])[1] < np.inf for tensor in group):
        return {}
    shares = np.zeros(channels.count)
    for tensor in group:
        np.maximum.at(
            shares, channels.numbers[tensor], widths[tensor] / (widths[tensor].max() or 1)
        )
    factors = np.clip(_FILL / np.where(shares > 0, shares, 1), 1, _MAX_FACTOR)
    factors[PINNED] = 1
    # A dense reader pays for the factors in its weights, so the two split the difference.
    readers = [a.op for a in channels.absorbers if a.power < 0 and a.tensor in group]
    if any(filter_layout(op) != "depthwise" for op in readers):
        factors **= 0.5
    return {tensor: factors[channels.numbers[tensor]] for tensor in group}
