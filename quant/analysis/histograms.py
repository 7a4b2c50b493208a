"""Histograms of activations, and the ranges that the histogram methods read from them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import islice

import numpy as np

from quant.backends.litert.runtime import running
from quant.data.workload import Subset
from quant.ir.graph import Model, Tensor
from quant.ir.grid import Array, Range

BINS = 512
PERCENTILE = 99.999
_VALUES_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Counts:
    """Values counted in equal bins from `low` to `high`."""

    low: float
    high: float
    counts: Array

    @classmethod
    def of(cls, values: Array, span: Range, bins: int = BINS) -> Counts:
        low, high = span
        places = (values - np.float32(low)) * np.float32(bins / (high - low or 1))
        places = np.fmin(np.fmax(places, 0), bins - 1).astype(np.intp)
        return cls(low, high, np.bincount(places, minlength=bins))

    @property
    def centres(self) -> Array:
        edges = np.linspace(self.low, self.high, len(self.counts) + 1)
        return (edges[:-1] + edges[1:]) / 2

    def merged(self, other: Counts) -> Counts:
        low, high = min(self.low, other.low), max(self.high, other.high)
        if (self.low, self.high) == (other.low, other.high):
            return Counts(low, high, self.counts + other.counts)
        centres = np.concatenate([self.centres, other.centres])
        weights = np.concatenate([self.counts, other.counts])
        return Counts(low, high, np.histogram(centres, BINS, (low, high), weights=weights)[0])


def spread(values: Array, limit: int) -> Array:
    """About `limit` values, at a stride that visits every channel."""
    stride = max(1, values.size // limit)
    while values.ndim and math.gcd(stride, values.shape[-1]) > 1:
        stride += 1
    return values.reshape(-1)[::stride]


def measure_histograms(
    model: Model,
    index: int,
    samples: Subset,
    spans: dict[Tensor, Range],
    values_per_sample: int,
    threads: int,
) -> dict[Tensor, Counts]:
    tensors = [tensor for tensor, span in spans.items() if np.isfinite(span[1] - span[0])]
    totals: dict[Tensor, Counts] = {}
    if not tensors:
        return totals
    with running(model, index, tensors) as runner:

        def pick(sample: int) -> list[Array]:
            return [
                spread(values, values_per_sample).copy() for values in runner.run(samples[sample])
            ]

        picks = runner.map(pick, range(len(samples)), threads)
        while batch := list(islice(picks, max(_VALUES_AT_ONCE // values_per_sample, 1))):
            for tensor, values in zip(tensors, zip(*batch, strict=True), strict=True):
                counts = Counts.of(np.concatenate(values), spans[tensor])
                totals[tensor] = totals[tensor].merged(counts) if tensor in totals else counts
    return totals


def histogram_range(histogram: Counts, method: str, levels: int) -> Range:
    """The range that a histogram method picks for a grid of `levels` steps."""
    centres = histogram.centres
    if method == "percentile":
        share = 100 * np.cumsum(histogram.counts) / histogram.counts.sum()
        first, last = np.argmax(share > 100 - PERCENTILE), np.argmax(share >= PERCENTILE)
        return float(centres[first]), float(centres[last])
    if method == "mse":
        firsts, lasts = np.triu_indices(BINS, 1)
        firsts, lasts = _promising(histogram, firsts, lasts, levels)
    else:
        start = BINS // 2 if method == "mse-symmetric" else int(np.argmax(histogram.counts))
        firsts, lasts = _growing_windows(start)
    lows, highs = np.minimum(centres[firsts], 0), np.maximum(centres[lasts], 0)
    steps = np.maximum(highs - lows, 1e-30)[:, None] / levels
    zeros = np.rint(-lows[:, None] / steps)
    restored = (np.clip(np.rint(centres / steps) + zeros, 0, levels) - zeros) * steps
    best = np.argmin((restored - centres) ** 2 @ histogram.counts)
    return float(lows[best]), float(highs[best])


def _growing_windows(start: int) -> tuple[Array, Array]:
    """Windows that grow from one bin, to the left and to the right in turn."""
    turns = np.arange(1, 2 * BINS)
    return np.maximum(start - (turns + 1) // 2, 0), np.minimum(start + turns // 2, BINS - 1)


def _promising(histogram: Counts, firsts: Array, lasts: Array, levels: int) -> tuple[Array, Array]:
    """Of all windows, the few hundred with the least error if rounding errors were uniform."""
    centres, counts = histogram.centres, histogram.counts
    gaps = centres[:, None] - centres
    below, above = np.maximum(gaps, 0) ** 2 @ counts, np.minimum(gaps, 0) ** 2 @ counts
    inside = np.cumsum(counts)[lasts] - np.cumsum(counts)[firsts] + counts[firsts]
    widths = np.maximum(centres[lasts], 0) - np.minimum(centres[firsts], 0)
    errors = below[firsts] + above[lasts] + inside * (widths / levels) ** 2 / 12
    best = np.sort(np.argpartition(errors, 256)[:256])
    return firsts[best], lasts[best]
