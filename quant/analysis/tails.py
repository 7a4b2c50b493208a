"""Trades clipping against rounding, each weighed by its effect on the outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from quant.analysis.budget import Budget
from quant.analysis.extremes import TAIL_SAMPLES, Extremes
from quant.analysis.ranges import fits_a_grid
from quant.analysis.sensitivity import Directions, Effect, measure_effects
from quant.data.workload import Calls
from quant.ir.graph import Model, Tensor
from quant.ir.grid import EVERYTHING, Array, Range, clip_range
from quant.ops.roles import clamp_of

# Fractions of a tensor's observed extremes. New samples exceed old ones, so some lie above 1.
_FRACTIONS = np.array([0.3, 0.4, 0.5, 0.57, 0.65, 0.72, 0.8, 0.87, 0.94, 1, 1.08, 1.17, 1.3, 1.5])
_THINNING = 0.2  # about a normal distribution's, beyond its top tenth
_REACHES = np.array([-1.0, 0, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 7, 8, 10])


@dataclass(frozen=True)
class Tail:
    """One end of each channel, as a distance from zero.

    A `share` of the samples peak beyond `start`, by exponentially distributed amounts that
    average `spread`. Nothing beyond `limit` can occur or matter.
    """

    start: Array
    spread: Array
    share: Array
    peak: Array
    limit: Array
    samples: int
    weight: Array

    @classmethod
    def fit(cls, peaks: Array, samples: int, limit: float, weight: Array) -> Tail:
        limit = max(limit, 0.0)
        peaks = np.clip(peaks[: max(2, samples // 4)].astype(float), 0, limit)
        if (peaks[:3] == peaks.max()).all(axis=0).any() and len(peaks) >= 3:
            limit = float(peaks.max())  # several samples reach the very same value: it is a bound
        excess = peaks - peaks[-1]
        count = np.maximum((excess > 0).sum(axis=0), 1)
        spread = excess.sum(axis=0) / count * (1 + 1 / count)
        if samples < 8:
            spread = np.maximum(spread, 0.1 * peaks[0])
        limits = np.full(peaks.shape[1], limit)
        return cls(peaks[-1], spread, count / samples, peaks[0], limits, samples, weight)

    def scaled(self, factors: Array) -> Tail:
        start, spread, peak, limit = (
            v * factors for v in (self.start, self.spread, self.peak, self.limit)
        )
        return Tail(start, spread, self.share, peak, limit, self.samples, self.weight / factors**2)

    @property
    def thinning(self) -> Array:
        """Real tails fall faster than exponentially, which only many samples can be trusted on."""
        count = self.share * self.samples
        return np.asarray(_THINNING * count / TAIL_SAMPLES * min(self.samples / 128, 1))

    def errors(self, ends: Array) -> Array:
        """Each channel's output error when cut at `ends`, which broadcast against the channels."""
        beyond = np.maximum(ends - self.start, 0) / np.maximum(self.spread, 1e-30)
        short = np.maximum(self.start - ends, 0)
        room = np.minimum(self.spread, np.maximum(self.limit - ends, 0) * 0.7)
        chance = self.share * np.exp(-np.minimum(beyond + self.thinning * beyond**2, 50))
        fitted = chance * 2 * room * (room + short)
        seen = np.maximum(self.peak - ends, 0) ** 2 / self.samples
        return np.asarray(self.weight * np.maximum(fitted + 0.5 * short**2, seen))

    def own_ends(self, other: Array, rounding: Array) -> Array:
        """The best end for each channel, if it had a grid to itself."""
        ends = np.clip(self.start + _REACHES[:, None] * self.spread, 0.5 * self.peak, self.limit)
        best = np.argmin(self.errors(ends) + rounding * (ends + other) ** 2, axis=0)
        return np.asarray(ends[best, np.arange(len(best))])


@dataclass(frozen=True)
class Profile:
    """All that the choice of an activation's grid depends on."""

    low: Tail
    high: Tail
    effect: Effect

    @classmethod
    def of(cls, extremes: Extremes, effect: Effect, limits: Range) -> Profile:
        low = Tail.fit(-extremes.lows, extremes.samples, -limits[0], effect.clip_low)
        high = Tail.fit(extremes.highs, extremes.samples, limits[1], effect.clip_high)
        return cls(low, high, effect)

    def scaled(self, factors: Array) -> Profile:
        return Profile(
            self.low.scaled(factors), self.high.scaled(factors), self.effect.scaled(factors)
        )

    @property
    def span(self) -> Range:
        return -float(self.low.peak.max()), float(self.high.peak.max())

    def own_ranges(self, levels: int) -> tuple[Array, Array]:
        rounding = self.effect.active / (12 * levels**2)
        lows = self.low.own_ends(self.high.peak, rounding)
        return lows, self.high.own_ends(self.low.peak, rounding)

    def rounding_error(self, step: float) -> float:
        """A step far above a channel's values erases them, which is the worst that it can do."""
        size = self.effect.variance + self.effect.mean**2
        return float(self.effect.active @ np.minimum(step**2 / 12, 4 * size + 1e-2 * step**2))

    def clipping_error(self, span: Range) -> float:
        ends = np.array(-span[0]), np.array(span[1])
        return float(self.low.errors(ends[0]).sum() + self.high.errors(ends[1]).sum())


def measure_profiles(
    model: Model,
    calls: Calls,
    directions: Mapping[str | None, Directions],
    extremes: Mapping[Tensor, Extremes],
    visible: Mapping[Tensor, Range],
    budget: Budget,
    threads: int,
) -> dict[Tensor, Profile]:
    """A profile of each activation that has finite values and an effect on the outputs."""
    clamps = {tensor: clamp_of(op) for op in model.ops() for tensor in op.outputs}
    profiles = {}
    for entry in (entry for entry in model.entries() if entry.key in calls):
        samples = calls[entry.key].spread(budget.gradient_samples(entry.subgraph))
        effects = measure_effects(model, entry.index, samples, directions[entry.key], threads)
        for tensor, effect in effects.items():
            if tensor in extremes and len(effect.gain) == extremes[tensor].highs.shape[1]:
                limits = clip_range(visible.get(tensor, EVERYTHING), clamps.get(tensor, EVERYTHING))
                profile = Profile.of(extremes[tensor], effect, limits)
                if fits_a_grid(profile.span):
                    profiles[tensor] = profile
    return profiles


def least_error_range(profiles: list[Profile], span: Range, levels: int) -> Range:
    """The range with the least output error, for tensors that share a grid."""
    lows = _candidates(max(-span[0], 0), [profile.low for profile in profiles])
    highs = _candidates(max(span[1], 0), [profile.high for profile in profiles])
    below = sum(profile.low.errors(lows[:, None]).sum(axis=1) for profile in profiles)
    above = sum(profile.high.errors(highs[:, None]).sum(axis=1) for profile in profiles)
    rounding = sum(profile.effect.active.sum() for profile in profiles) / (12 * levels**2)
    errors = np.add.outer(below, above) + rounding * np.add.outer(lows, highs) ** 2
    low, high = np.unravel_index(np.argmin(errors), errors.shape)
    return -float(lows[low]), float(highs[high])


def _candidates(end: float, tails: list[Tail]) -> Array:
    limit = max(end, *(float(tail.limit.max()) for tail in tails))
    return np.unique(np.minimum(end * _FRACTIONS, limit))
