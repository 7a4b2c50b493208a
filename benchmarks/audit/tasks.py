"""What a model is used for, and how many points of that a file loses.

Every measure is a ratio of two sums over independent samples, so one formula gives its sampling
error. Where nobody labelled the samples, the float model's probabilities stand in for labels:
a decision that flips at even odds then costs nothing, and a confident one costs a whole sample.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.audit.program import Array, Run

# From a sample's answer, the float model's answer and the truth, to points earned and possible.
Measure = Callable[[Any, Any, Any], tuple[float, float]]


@dataclass(frozen=True)
class Samples:
    """`calibration` has an array for each input. A fresh sample is what `Task.use` takes."""

    calibration: list[Array]
    fresh: Sequence[Sequence[Array]]
    truth: Sequence[Any] | Array | None = None


@dataclass(frozen=True)
class Loss:
    """All in points of a hundred. `error` is the standard error of `lost`."""

    measure: str
    float_points: float
    lost: float
    error: float


def outputs(run: Run, *sample: Array) -> list[Array]:
    return run(*sample)


@dataclass(frozen=True)
class Task:
    """`use` is the application: it takes a model and a sample, and gives the answer."""

    measures: Mapping[str, Measure]
    use: Callable[..., Any] = outputs

    def answers(self, run: Run, samples: Samples) -> list[Any]:
        return [self.use(run, *sample) for sample in samples.fresh]

    def losses(self, answers: list[Any], reference: list[Any], samples: Samples) -> list[Loss]:
        truth = [None] * len(answers) if samples.truth is None else samples.truth
        losses = []
        for name, measure in self.measures.items():
            before, pull_before = _ratio(list(map(measure, reference, reference, truth)))
            after, pull_after = _ratio(list(map(measure, answers, reference, truth)))
            error = float(np.linalg.norm(pull_before - pull_after))
            losses.append(Loss(name, before, before - after, error))
        return losses


def _ratio(tallies: list[tuple[float, float]]) -> tuple[float, Array]:
    """The points, and each sample's pull on them (the delta method). NaN earns nothing."""
    earned, possible = np.nan_to_num(np.array(tallies, np.float64)).T
    total = max(possible.sum(), 1e-12)
    share = earned.sum() / total
    return float(100 * share), 100 * (earned - share * possible) / total


def sigmoid(logits: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-np.clip(logits, -60, 60))))


def accuracy(answer: list[Array], _: Any, label: int) -> tuple[float, float]:
    return float(answer[0].argmax() == label), 1


def expected_accuracy(answer: list[Array], reference: list[Array], _: Any) -> tuple[float, float]:
    """For an output of class probabilities."""
    return float(reference[0].flat[answer[0].argmax()]), 1


def expected_decision(output: int, logit: bool = False) -> Measure:
    """For one score that is compared with a half."""

    def measure(answer: list[Array], reference: list[Array], _: Any) -> tuple[float, float]:
        score, chance = (
            (sigmoid(given[output]) if logit else given[output]).item()
            for given in (answer, reference)
        )
        return chance if score > 0.5 else 1 - chance, 1

    return measure


def recall(fired: int, _: Any, spoken: int) -> tuple[float, float]:
    """Phrases count from 1, and 0 is none."""
    return float(spoken > 0 and fired == spoken), float(spoken > 0)


def rejection(fired: int, _: Any, spoken: int) -> tuple[float, float]:
    return float(spoken == 0 and fired == 0), float(spoken == 0)


def explained_variance(answer: list[Array], reference: list[Array], truth: Any) -> tuple[Any, Any]:
    """R². `truth` is the right value, or None for the float model's, and the samples' mean."""
    value, mean = truth
    value = reference[0].ravel() if value is None else value
    spread = np.square(value - mean).sum()
    return spread - np.square(answer[0].ravel() - value).sum(), spread


def overlap(found: Array, _: Any, mask: Array) -> tuple[float, float]:
    """Intersection over union. `mask` may hold probabilities."""
    shared = float(mask[found].sum())
    return shared, float(found.sum() + mask.sum()) - shared


def keypoint_similarity(output: int, columns: int, falloff: float, count: int = 0) -> Measure:
    """COCO's OKS with the float model's first `count` points; `falloff` is its k."""

    def measure(answer: list[Array], reference: list[Array], _: Any) -> tuple[float, float]:
        points, right = (
            given[output].reshape(-1, columns)[: count or None, :2] for given in (answer, reference)
        )
        area = np.ptp(right, axis=0).prod()
        distances = np.square(points - right).sum(-1)
        return float(np.exp(-distances / (2 * area * falloff**2)).mean()), 1

    return measure


def cosine(run: Run, *pair: Array) -> list[Array]:
    """Each input holds the two texts of a pair."""
    one, other = (run(*text)[0].ravel() for text in zip(*pair, strict=True))
    return [np.array(one @ other / max(np.linalg.norm(one) * np.linalg.norm(other), 1e-12))]


def correlation(answer: list[Array], _: Any, truth: Array) -> tuple[float, float]:
    """Pearson's, at the float model's mean and deviation; noise adds to the deviation."""
    label, mean, deviation = truth
    value = (answer[0].item() - mean) / deviation
    return label * value, (label**2 + value**2) / 2
