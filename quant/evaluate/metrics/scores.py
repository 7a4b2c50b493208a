"""Outputs that get a threshold: scores, and masks.

The user's threshold is unknown. Averaged over all thresholds, the regret of a changed score is
half its squared change, and it is set against the positives that there were to find.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from quant.analysis.sensitivity import through_sigmoid, through_softmax
from quant.evaluate.metrics.base import (
    Figure,
    Metric,
    Outputs,
    Part,
    Tally,
    energy,
    log_softmax,
    noise_like,
    sigmoid,
)
from quant.ir.grid import Array

Link = Literal["none", "sigmoid", "softmax"]

THRESHOLD = 0.5
# One positive in fifty samples. With fewer, the rounding of scores near zero is no loss.
LEAST_POSITIVES = 0.02
# Of F1, per squared change over squared score.
LONE_SCORE_COST = 0.75
# Neighbouring anchors and pixels stand in for each other (face_detection, selfie_segmentation).
DENSE_SCORE_COST = 0.5
# Of recall, per relative change of a trigger's score (openWakeWord's phrases at 4 bits).
_SHIFT_COST = 0.3
# Per squared loss of F1: the first decisions to change are near-ties. Basic Pitch's notes lie
# near the threshold, over a haze of low scores that hides their squared change.
MAP_FLIP_COST, ANCHOR_FLIP_COST = 3.0, 1.0
_MANY_DECISIONS = 100


@dataclass(frozen=True, kw_only=True, eq=False)
class Scores(Metric):
    """`link` turns the values into probabilities. `typical` is a sample's usual weight."""

    link: Link = "none"
    temperature: float = 1.0
    price: float = LONE_SCORE_COST
    typical: float = 1.0
    triggers: bool = False  # it is one score that seldom fires
    flip_cost: float = 0.0

    measure = "F1 of the decisions"
    least_weight = LEAST_POSITIVES

    def chances(self, values: Array) -> Array:
        if self.link == "softmax":
            return np.exp(log_softmax(values / self.temperature))
        return sigmoid(values) if self.link == "sigmoid" else np.clip(values, 0, 1)

    def compare(self, expected: Outputs, found: Outputs, label: Array | None = None) -> Tally:
        ours, theirs = map(self.chances, self._pair(expected, found))
        wanted, given = ours > THRESHOLD, theirs > THRESHOLD
        agreed, decisions = 2 * int((wanted & given).sum()), int(wanted.sum() + given.sum())
        tally = Tally(energy(ours), self.price * energy(ours - theirs), 0, agreed, decisions)
        if label is None or ours.size != 1 or label not in (0, 1):
            return tally
        hits = wanted.item() == label, given.item() == label
        return tally._replace(labelled=1, float_score=hits[0], score=hits[1])

    def result(self, tallies: Array) -> Figure:
        figure = super().result(tallies)
        least = min(self.flip_cost * (1 - figure.value) ** 2, 1.0)
        if figure.total.decisions < _MANY_DECISIONS or not 0 < figure.loss < least:
            return figure
        low, high = (min(end * least / figure.loss, 1.0) for end in (figure.low, figure.high))
        return replace(figure, loss=least, low=low, high=high)

    def cost(self, share: float) -> float:
        """Fewer false alarms do not make up for a missed trigger, so a shift counts in full."""
        return max(float(share), _SHIFT_COST * float(share) ** 0.5 * self.triggers)

    def directions(
        self, outputs: Outputs, random: np.random.Generator
    ) -> Iterator[tuple[Part, Array]]:
        values = self.part.of(outputs)
        noise = self._noise(values, random) * (self.price / self.typical) ** 0.5
        if self.link == "sigmoid":
            noise = through_sigmoid(noise, self.chances(values))
        elif self.link == "softmax":
            noise = through_softmax(noise, self.chances(values)) / self.temperature
        yield self.part, noise

    def _noise(self, values: Array, random: np.random.Generator) -> Array:
        return noise_like(values, random)

    def confidence(self, outputs: Outputs) -> Array | None:
        return np.asarray(self.chances(self.part.of(outputs)).max(axis=1))


@dataclass(frozen=True, kw_only=True, eq=False)
class Mask(Scores):
    """With `rarity`, each pixel has one of several classes, and a small one counts as much."""

    rarity: Array | None = None

    measure = "IoU"

    def compare(self, expected: Outputs, found: Outputs, label: Array | None = None) -> Tally:
        ours, theirs = map(self.chances, self._pair(expected, found))
        if self.rarity is None:
            wanted, given, rarity = ours > THRESHOLD, theirs > THRESHOLD, np.ones(1)
            common, either = (wanted & given).sum(), (wanted | given).sum()
        else:
            wanted, given, rarity = ours.argmax(axis=1), theirs.argmax(axis=1), self.rarity
            common = rarity[wanted[wanted == given]].sum()
            either = rarity[wanted].sum() + rarity[given].sum() - common
        root = np.sqrt(rarity, dtype=np.float32)
        error = self.price * energy((ours - theirs) * root)
        return Tally(energy(ours * root), error, 0, float(common), float(either))

    def _noise(self, values: Array, random: np.random.Generator) -> Array:
        noise = noise_like(values, random)
        return noise if self.rarity is None else noise * np.sqrt(self.rarity, dtype=np.float32)
