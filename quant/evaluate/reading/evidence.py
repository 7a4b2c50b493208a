"""What the source's results on some samples show of one part of an output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from quant.evaluate.metrics.base import Outputs, Part
from quant.evaluate.metrics.classes import temperature_of
from quant.evaluate.reading.structure import Origin
from quant.ir.grid import Array

MANY_ROWS = 16
_MOST_VALUES = 1 << 18
_LEAST_SIDE = 8
_ROUNDING = 1e-3
_TRAINED_TEMPERATURES = 0.3, 5.0  # the corpus has 0.5 to 2
# A sigmoid gives 0.12 at the first. Under the second, no sample came anywhere near a threshold.
_UNLIKELY_LOGIT, _HOPELESS_LOGIT = -2.0, -14.0


@dataclass(frozen=True, eq=False)
class Evidence:
    """`shape` is the part's, less its channels."""

    part: Part
    results: Sequence[Outputs]
    origin: Origin
    shape: tuple[int, ...]

    def only(self, columns: Array) -> Evidence:
        return self if len(columns) == self.width else replace(self, part=self.part.only(columns))

    @cached_property
    def samples(self) -> list[Array]:
        return [self.part.of(outputs) for outputs in self.results]

    @cached_property
    def table(self) -> Array:
        """Rows of all samples: all, or a seeded choice."""
        width = self.width
        rows = np.concatenate([sample for sample in self.samples if sample.shape[1] == width])
        most = max(_MOST_VALUES // width, 64)
        if len(rows) > most:
            rows = rows[np.random.default_rng(0).choice(len(rows), most, replace=False)]
        return rows.astype(np.float64) if len(rows) else np.zeros((1, width))

    @property
    def width(self) -> int:
        return int(self.samples[0].shape[1])

    @property
    def rows(self) -> float:
        return float(np.mean([len(sample) for sample in self.samples]))

    @property
    def is_ragged(self) -> bool:
        return len({sample.shape[1] for sample in self.samples}) > 1

    @property
    def is_image(self) -> bool:
        return sum(side >= _LEAST_SIDE for side in self.shape) >= 2

    @cached_property
    def bounded(self) -> Array:
        """For each column, whether it lies from 0 to 1."""
        return np.asarray(((self.table >= 0) & (self.table <= 1 + _ROUNDING)).all(axis=0))

    @cached_property
    def medians(self) -> Array:
        return np.asarray(np.median(self.table, axis=0))

    @property
    def rare_scores(self) -> Array:
        """For each column, whether it has probabilities that are mostly low."""
        return np.asarray(self.bounded & (self.medians < 0.25))

    @property
    def rare_logits(self) -> Array:
        """For each column, whether a sigmoid would make such probabilities of it."""
        reachable = self.table.max() > _HOPELESS_LOGIT
        return np.asarray((self.medians < _UNLIKELY_LOGIT) & reachable & (self.origin == "linear"))

    @property
    def has_objectness(self) -> bool:
        """YOLOv5's classes are given the object, so they stay high where its first score is low."""
        classes = np.median(self.table[:, 1:].max(axis=1, initial=0))
        return bool(self.rows >= MANY_ROWS and self.medians[0] < 0.01 and classes > 0.1)

    @property
    def is_decisive(self) -> bool:
        """Whether it is mostly near 0 or 1, as coordinates and pictures are not."""
        usual = 0.7 if self.rows * self.width > 1 else 0.5
        return bool(np.mean(np.abs(self.table - 0.5) > 0.35) > usual)

    def _rows_add_to_one(self, values: Array) -> bool:
        return self.width > 1 and bool((np.abs(values.sum(axis=1) - 1) < 20 * _ROUNDING).all())

    @property
    def is_distribution(self) -> bool:
        return bool(self.bounded.all()) and self._rows_add_to_one(self.table)

    @property
    def is_log_distribution(self) -> bool:
        return self._rows_add_to_one(np.exp(np.minimum(self.table, 1)))

    @property
    def is_unit(self) -> bool:
        return self.width > 4 and self._rows_add_to_one(self.table**2)

    @cached_property
    def winners(self) -> Array:
        """The share of the rows in which each column is the largest."""
        return np.bincount(self.table.argmax(axis=1), minlength=self.width) / len(self.table)

    @property
    def has_winners(self) -> bool:
        """Whether the columns compete as a trained classifier's logits do.

        One stands out, further than any falls behind. Where there are too few to tell that, what
        one gains the others lose.
        """
        if self.width < 2 or len(self.table) < 8 or (self.winners > 0.002).sum() < 2:
            return False
        coldest, hottest = _TRAINED_TEMPERATURES
        if not coldest < temperature_of(self.table, probabilities=False) < hottest:
            return False
        changes = self.table - self.table.mean(axis=0)
        if self.width < 6:
            contested = self.rows >= MANY_ROWS or (self.width <= 3 and self.winners.min() > 0.1)
            return bool(contested and changes.sum(axis=1).var() < 0.15 * changes.var(axis=0).sum())
        if self.rows >= MANY_ROWS:  # one class may be the background, and win nearly everywhere
            return _stands_out(self.table)
        # Among coordinates, the largest is the one with the largest mean.
        earned = np.mean(changes.argmax(axis=1) == self.table.argmax(axis=1)) > 0.6
        return bool(earned and _stands_out(self.table) and _stands_out(changes))


def _stands_out(rows: Array) -> bool:
    lowest, *_, second, first = np.sort(rows - rows.mean(axis=1, keepdims=True)).mean(axis=0)
    return bool(first > -1.3 * lowest and first - second > 0.15 * first)
