"""Running sums over a layer's inputs, and the regression that they allow."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from quant.ir.grid import Array

_WILD = 16  # times the median squared error
_RUNS = 8


@dataclass(frozen=True)
class Rows:
    """A layer's quantized inputs [groups, rows, columns], and the errors that it should undo."""

    seen: Array
    errors: Array
    trust: Array  # a weight per row

    @classmethod
    def of(cls, seen: Array, errors: Array) -> Rows:
        """A few wild rows, such as clipped tokens or attention sinks, must not steer the fit."""
        sizes = np.einsum("grc,grc->r", errors, errors)
        trust = 1 / np.maximum(sizes / (_WILD * np.median(sizes) + 1e-30), 1)
        return cls(seen, errors, trust.astype(np.float32))

    def about(self, mean: Array, mean_error: Array) -> tuple[Array, Array]:
        root = np.sqrt(self.trust)[:, None]
        seen, errors = self.seen - mean, self.errors - mean_error
        return np.multiply(seen, root, out=seen), np.multiply(errors, root, out=errors)


@dataclass
class Moments:
    """Weighted means, and sums of products about them."""

    rows: int
    weight: float
    mean: Array  # [groups, 1, columns]
    mean_error: Array
    covariance: Array  # [groups, columns, columns]
    cross: Array  # of the inputs with the errors

    @classmethod
    def of(cls, rows: Rows) -> Moments:
        weight = float(rows.trust.sum())
        shares = (rows.trust / weight)[None]
        means = shares @ rows.seen, shares @ rows.errors
        seen, errors = rows.about(*means)
        return cls(len(rows.trust), weight, *means, seen.mT @ seen, seen.mT @ errors)

    def add(self, other: Moments) -> Moments:
        """Chan's update, which float32 can bear where means are large."""
        share = other.weight / (self.weight + other.weight)
        apart, errors_apart = other.mean - self.mean, other.mean_error - self.mean_error
        lever = apart.mT * (self.weight * share)
        self.covariance += other.covariance + lever * apart
        self.cross += other.cross + lever * errors_apart
        self.mean = self.mean + share * apart
        self.mean_error = self.mean_error + share * errors_apart
        self.rows, self.weight = self.rows + other.rows, self.weight + other.weight
        return self

    @property
    def variances(self) -> Array:
        return np.asarray(np.diagonal(self.covariance, axis1=1, axis2=2) / self.weight)

    @property
    def is_mostly_constant(self) -> bool:
        return bool(np.square(self.mean).sum() > self.variances.sum())

    def hessian(self, centred: bool, doubt: float = 1.0) -> Array:
        """Per row. With few rows per column, most of the measured correlation is chance."""
        variances = self.variances.astype(np.float64)
        columns = variances.shape[1]
        floor = 1e-3 * variances.mean(axis=1, keepdims=True) + 1e-6 * variances.mean()
        floor += 1e-9 * np.square(self.mean, dtype=np.float64).mean() + 1e-30
        result = np.divide(self.covariance, self.weight, dtype=np.float64)
        places = np.arange(columns)
        chance = 0.003 + doubt * columns / self.rows
        result[:, places, places] += variances * chance + floor
        if not centred:  # with no bias to take it up, the mean is one more direction to get right
            result += self.mean.mT.astype(np.float64) * self.mean
        return np.asarray(result)


def regress(moments: Moments, unseen: Rows, centred: bool) -> Array | None:
    """The matrix that predicts the errors from the inputs, as far as unseen rows bear it out."""
    cross = moments.cross / moments.weight
    if not centred:
        cross += moments.mean.mT * moments.mean_error
    if len(unseen.trust) < 4 or not cross.any():
        return None
    change = np.linalg.solve(moments.hessian(centred, doubt=1.2), cross).astype(np.float32)
    seen, errors = unseen.about(moments.mean * centred, moments.mean_error * centred)
    predicted = seen @ change
    # Rows of one sample are alike, so the standard error is taken over runs of rows.
    agreement = np.einsum("grc,grc->r", predicted, errors)
    runs = np.array([run.sum() for run in np.array_split(agreement, min(_RUNS, len(agreement)))])
    assured, size = runs.sum() - runs.std() * len(runs) ** 0.5, np.vdot(predicted, predicted)
    return change * np.float32(min(assured / size, 1.5)) if assured > 0 and size > 0 else None
