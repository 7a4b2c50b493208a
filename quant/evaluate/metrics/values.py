"""Outputs that are used as numbers. Their error is set against how much they vary."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quant.evaluate.metrics.base import Metric, Outputs, Part, Tally, energy, noise_like
from quant.ir.grid import Array

# The loss per squared error over variance. That ratio is what a perfect model's R² would lose.
VALUES_COST = 0.85
# Similarities average the error out: minilm keeps its correlation within a point down to 12 dB.
EMBEDDING_COST = 0.25
# Boxes are judged by their overlap, which the spread of their raw numbers understates.
ATTACHED_COST = 0.5
# Classifiers and detectors keep their accuracy down to a plain SQNR of about 10 dB.
ROUGH_COST = 0.15
_STILL = 1e-10  # of the energy: a variance that is only float32's rounding


def variation(samples: Sequence[Array]) -> Array:
    """Each column's variance between samples, or its energy if it is a constant."""
    rows = np.concatenate(samples).astype(np.float64)
    if not rows.size:
        return np.zeros(max(rows.shape[1], 1))
    if len(samples) > 1 and len({sample.shape for sample in samples}) == 1:
        variance = rows.reshape(len(samples), *samples[0].shape).var(axis=0, ddof=1).mean(axis=0)
    else:
        variance = rows.var(axis=0)
    size = (rows**2).mean(axis=0)
    return np.asarray(np.where(variance > _STILL * size, variance, size))


def evened(variances: Array) -> Array:
    """Wide channels must not hide the rest, and nearly dead ones must not count as much."""
    live = variances[variances > 0]
    if not live.size:
        return np.ones_like(variances)
    return np.asarray(np.maximum(variances, max(np.quantile(live, 0.25), np.median(live) / 16)))


@dataclass(frozen=True, kw_only=True, eq=False)
class Values(Metric):
    """Values under `floor` count as equal. With a `gate`, a row counts as far as it is acted on.

    `rows` is a sample's usual weight.
    """

    variances: Array
    price: float = VALUES_COST
    floor: float = -np.inf
    gate: Metric | None = None
    rows: float = 1.0

    measure = "error over variation"
    decides = False

    def _scales(self, outputs: Outputs, values: Array) -> tuple[Array, float]:
        """What each value's error is multiplied by, and the sample's weight."""
        scales = ((self.variances * len(self.variances)) ** -0.5).astype(np.float32)
        if len(scales) != values.shape[1]:  # the last axis is open
            scales = np.full(1, (self.variances.mean() * values.shape[1]) ** -0.5, np.float32)
        confidence = self.gate.confidence(outputs) if self.gate else None
        if confidence is None or len(confidence) != len(values):
            return scales, len(values)
        return confidence[:, None] * scales, energy(confidence)

    def compare(self, expected: Outputs, found: Outputs, label: Array | None = None) -> Tally:
        ours, theirs = (np.maximum(values, self.floor) for values in self._pair(expected, found))
        scales, weight = self._scales(expected, ours)
        return Tally(weight, self.price * energy((ours - theirs) * scales))

    def directions(
        self, outputs: Outputs, random: np.random.Generator
    ) -> Iterator[tuple[Part, Array]]:
        values = self.part.of(outputs)
        scales = self._scales(outputs, values)[0] * (values >= self.floor)
        yield self.part, noise_like(values, random) * scales * (self.price / self.rows) ** 0.5

    def value(self, total: Tally) -> float:
        return (total.error / self.price / total.weight) ** 0.5 if total.weight else 0.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Closeness(Values):
    """For inputs that are only noise, between which a model's outputs may hardly vary."""

    measure = "error over signal"
