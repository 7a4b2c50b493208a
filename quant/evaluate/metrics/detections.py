"""Compares detections as sets, since rounding reorders those of nearly equal score."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from quant.evaluate.metrics.base import Metric, Outputs, Part, Tally, energy
from quant.evaluate.metrics.scores import LEAST_POSITIVES, LONE_SCORE_COST
from quant.ir.grid import Array

MIN_OVERLAP = 0.5
SHOWN_SCORE = 0.25  # YOLO's default threshold
_LEAST_SCORE = 0.05
_MOST_CANDIDATES = 300
# Per squared loss of IoU, since the error adds in quadrature to the source's own.
_BOX_COST = 1.0
_LEAST_OVERLAP = 0.2
# Of the picture: labels are no more exact, so the smallest boxes get this much room on each side.
_EDGE_DOUBT = 0.005
_OTHER_CLASS = 0.5  # a box's runner-up class is often a near-tie, which a list does not show

BoxFormat = Literal["corners", "centres"]


@dataclass(frozen=True)
class Found:
    """Best first. Whatever is not listed scored `cut` or less."""

    boxes: Array
    scores: Array
    classes: Array
    cut: float

    def only(self, kept: Array) -> Found:
        return Found(self.boxes[kept], self.scores[kept], self.classes[kept], self.cut)


def box_format(boxes: Array) -> BoxFormat | None:
    """None for numbers that are not yet boxes, such as offsets from anchors."""
    if boxes.shape[1] != 4 or not len(boxes):
        return None
    if (boxes[:, 2:] >= boxes[:, :2]).all(axis=1).mean() > 0.98:
        return "corners"
    return "centres" if (boxes >= 0).all(axis=1).mean() > 0.95 else None


def _corners(boxes: Array, format: BoxFormat | None) -> Array:
    if format != "centres":
        return boxes
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


@dataclass(frozen=True)
class Anchored:
    """A row for every anchor, as YOLO gives: a box, then scores, the first maybe objectness."""

    boxes: Part
    scores: Part
    format: BoxFormat
    objectness: bool

    def __call__(self, outputs: Outputs) -> Found:
        scores = self.scores.of(outputs)
        if self.objectness:
            scores = scores[:, :1] * scores[:, 1:]
        live = np.flatnonzero(scores.max(axis=1) > _LEAST_SCORE)
        rows, classes = np.nonzero(scores[live] > _LEAST_SCORE)
        best = np.argsort(-scores[live[rows], classes], kind="stable")[:_MOST_CANDIDATES]
        rows, classes = live[rows[best]], classes[best]
        kept = scores[rows, classes]
        cut = float(kept[-1]) if len(kept) == _MOST_CANDIDATES else _LEAST_SCORE
        return Found(_corners(self.boxes.of(outputs)[rows], self.format), kept, classes, cut)


@dataclass(frozen=True, kw_only=True)
class Listed:
    """Rows that the graph has picked, over one or more outputs. The numbers are of columns."""

    widths: dict[int, int]  # by output
    count: int | None  # the output that says how many rows are filled
    score: int = 0
    score_range: tuple[float, float] = (0.0, 1.0)
    threshold: float = 0.0
    label: int | None = None
    others: tuple[int, ...] = ()
    format: BoxFormat | None = None

    def place_of(self, column: int) -> int:
        return [place for place, width in self.widths.items() for _ in range(width)][column]

    def table(self, outputs: Outputs) -> tuple[Array, bool]:
        """The filled rows, and whether there was room for no more."""
        pieces = [outputs[place].reshape(-1, width) for place, width in self.widths.items()]
        room = min(map(len, pieces))
        count = room if self.count is None else int(np.clip(outputs[self.count].sum(), 0, room))
        return np.hstack([piece[:count] for piece in pieces]).astype(np.float64), count == room

    def __call__(self, outputs: Outputs) -> Found:
        table, full = self.table(outputs)
        low, high = self.score_range
        scores = np.clip((table[:, self.score] - low) / (high - low), 0, 1)
        classes = np.zeros(len(table)) if self.label is None else table[:, self.label]
        cut = max(scores.min() if full and len(scores) else 0, self.threshold)
        found = Found(_corners(table[:, self.others], self.format), scores, classes, float(cut))
        return found.only(np.argsort(-scores, kind="stable")[: min((scores > 0).sum(), 1000)])


@dataclass(frozen=True, kw_only=True, eq=False)
class Detections(Metric):
    """Rows with a `spread` are no plain boxes, and are matched by their distance in its units.

    Matching has no gradient, so `guides` steer the fit.
    """

    decode: Callable[[Outputs], Found]
    outputs: tuple[int, ...]
    extent: float  # about the size of the picture, in the units of the boxes
    suppresses: bool = False
    spread: Array | None = None
    guides: tuple[Metric, ...] = ()

    measure = "detections matched"
    least_weight = LEAST_POSITIVES

    @property
    def places(self) -> tuple[int, ...]:
        return self.outputs

    def final(self, found: Found) -> Found:
        """What is left after non-maximum suppression, unless the graph has done that."""
        if not self.suppresses:
            return found
        rivals = self._overlaps(found, found) > MIN_OVERLAP
        rivals &= found.classes[:, None] == found.classes
        kept = np.ones(len(rivals), bool)
        for row in range(len(kept)):
            if kept[row]:
                kept[row + 1 :] &= ~rivals[row, row + 1 :]
        return found.only(kept)

    def compare(self, expected: Outputs, found: Outputs, label: Array | None = None) -> Tally:
        return self._matched(self.decode(expected), self.decode(found))

    def _matched(self, ours: Found, theirs: Found) -> Tally:
        lost, invented = self._sought(ours, theirs), self._sought(theirs, ours)
        # A pair is met from both sides, and a lone detection, which counts double, from one.
        error = (lost.error + invented.error) / 2
        agreed, decisions = lost.agreed + invented.agreed, lost.decisions + invented.decisions
        return Tally(lost.weight, error, 0, agreed, decisions)

    def closeness(self, expected: Outputs, found: Outputs) -> dict[int, tuple[float, float]]:
        """Rows in another order are no error. What has no boxes gets the matching's own figures."""
        if not isinstance(self.decode, Listed):
            return {}
        ours, theirs = self.decode(expected), self.decode(found)
        tally = self._matched(ours, theirs)
        sums = dict.fromkeys(self.places, (tally.weight, tally.error / LONE_SCORE_COST))
        overlaps = self._overlaps(ours, theirs) * (ours.classes[:, None] == theirs.classes)
        if (matched := overlaps.max(axis=1, initial=0) >= MIN_OVERLAP).any() and self.decode.others:
            boxes, others = ours.boxes[matched], theirs.boxes[overlaps[matched].argmax(axis=1)]
            place = self.decode.place_of(self.decode.others[0])
            sums[place] = energy(boxes), energy(boxes - others)
        return sums

    def _sought(self, side: Found, other: Found) -> Tally:
        """Each detection of one side is paired with the other's candidate that is most like it."""
        side = self.final(side)
        scores, overlaps = side.scores[:, None], self._overlaps(side, other)
        same = side.classes[:, None] == other.classes
        offered = np.where(same, other.scores, other.scores * _OTHER_CLASS * (not self.suppresses))
        costs = LONE_SCORE_COST * (scores - offered) ** 2
        costs += _BOX_COST * (scores * (1 - overlaps)) ** 2 * (0.5 if self.suppresses else 1)
        paired = np.where(overlaps >= _LEAST_OVERLAP, costs, np.inf).min(axis=1, initial=np.inf)
        # It may just have missed the cut. A side whose scores are all too high excuses nothing.
        above = np.maximum(side.scores - min(side.cut, other.cut), 0)
        if not self.suppresses:  # in a list of the best few, near is near beside their spread
            above *= side.scores / max(above.max(initial=0), _LEAST_SCORE)
        matched = ((overlaps >= MIN_OVERLAP) & same).any(axis=1)
        missing = np.where(matched, np.inf, 2 * above**2)
        shown = (side.scores >= SHOWN_SCORE) & (matched | (above > side.scores / 4))
        kept = (overlaps >= MIN_OVERLAP) & same & (other.scores >= SHOWN_SCORE - _LEAST_SCORE)
        error = float(np.minimum(paired, missing).sum())
        return Tally(energy(side.scores), error, 0, kept[shown].any(axis=1).sum(), shown.sum())

    def _overlaps(self, first: Found, second: Found) -> Array:
        a, b = first.boxes[:, None], second.boxes[None]
        if self.spread is not None:
            distances = np.sqrt((((a - b) / self.spread) ** 2).sum(axis=-1) / max(a.shape[-1], 1))
            return np.asarray(1 - (LONE_SCORE_COST / _BOX_COST) ** 0.5 * distances)
        room = 2 * _EDGE_DOUBT * self.extent
        sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
        common = np.maximum(sides + room, 0).prod(axis=-1)
        areas = [np.maximum(box[..., 2:] - box[..., :2] + room, 0).prod(axis=-1) for box in (a, b)]
        return np.asarray(common / np.maximum(areas[0] + areas[1] - common, 1e-30))

    def directions(
        self, outputs: Outputs, random: np.random.Generator
    ) -> Iterator[tuple[Part, Array]]:
        for guide in self.guides:
            yield from guide.directions(outputs, random)
