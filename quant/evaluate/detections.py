"""Compares a detector's results as sets. Rounding reorders detections of nearly equal score."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from flatbuffers import flexbuffers

from quant.ir.graph import Subgraph
from quant.ir.grid import Array
from quant.ops.control import DETECTOR

MIN_OVERLAP = 0.5
# A detection this close to the other side's lowest score may just have missed the cut there.
_MARGINS = (0.01, 0.05)
_TIDYING = ("RESHAPE", "SQUEEZE", "CAST", "ADD")

Figures = tuple[float, ...]  # as in measure: signal, noise, agreement, and two unused classes


@dataclass
class Detector:
    """`places` are those of the boxes, classes, scores and count among a subgraph's outputs."""

    places: list[int]
    threshold: float

    @classmethod
    def ending(cls, subgraph: Subgraph) -> Detector | None:
        places = {tensor: place for place, tensor in enumerate(subgraph.outputs)}
        for op in reversed(subgraph.ops):
            if op.custom_code == DETECTOR and sum(t in places for t in op.outputs) == 4:
                threshold = flexbuffers.Loads(op.custom_options).get("nms_score_threshold", 0)
                return cls([places[tensor] for tensor in op.outputs], float(threshold))
            live = [tensor for tensor in op.operands if not tensor.is_constant]
            if op.kind in _TIDYING and len(live) == 1 and op.output in places:
                places[live[0]] = places[op.output]
        return None

    @property
    def classes(self) -> int:
        return self.places[1]

    def compare(self, expected: list[Array], found: list[Array]) -> dict[int, Figures]:
        ours, theirs = (
            _Detections([outputs[place] for place in self.places], self.threshold)
            for outputs in (expected, found)
        )
        return dict(zip(self.places, _figures(ours, theirs), strict=True))


class _Detections:
    def __init__(self, outputs: list[Array], threshold: float) -> None:
        boxes, classes, scores, count = (np.nan_to_num(o.astype(np.float64)) for o in outputs)
        kept = slice(max(int(count.sum()), 0))
        self.boxes = boxes.reshape(-1, 4)[kept]
        self.classes, self.scores = classes.ravel()[kept], scores.ravel()[kept]
        self.cut = self.scores.min() if len(self.scores) == scores.size > 0 else threshold

    def counterparts(self, other: _Detections) -> tuple[Array, Array, Array]:
        """Which have a counterpart, where those are, and which lack one with no excuse."""
        overlaps = _overlaps(self.boxes, other.boxes) * (self.classes[:, None] == other.classes)
        matched = overlaps.max(axis=1, initial=0) >= MIN_OVERLAP
        margin = np.clip((self.scores.max(initial=0) - self.cut) / 4, *_MARGINS)
        # At the cut of both sides: a file whose scores are all too high is not excused by them.
        near = np.maximum(abs(self.scores - other.cut), self.scores - self.cut) <= margin
        places = overlaps[matched].argmax(axis=1) if matched.any() else np.zeros(0, int)
        return matched, places, ~matched & ~near


def _overlaps(first: Array, second: Array) -> Array:
    """Intersection over union, of each of the first boxes with each of the second."""
    a, b = first[:, None], second[None]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    common = np.maximum(sides, 0).prod(axis=-1)
    areas = [(boxes[..., 2:] - boxes[..., :2]).prod(axis=-1) for boxes in (a, b)]
    return np.asarray(common / np.maximum(areas[0] + areas[1] - common, 1e-30))


def _figures(ours: _Detections, theirs: _Detections) -> list[Figures]:
    """Boxes and scores are compared in matched pairs, and the others count as lost scores.

    A detection weighs as much as its squared score, so that clutter hides nothing. Classes and
    the count get the scores' figures: their own differences are no measure of closeness.
    """
    matched, places, lost = ours.counterparts(theirs)
    invented = theirs.counterparts(ours)[2]

    def energy(values: Array) -> float:
        return float(np.vdot(values, values))

    weights = ours.scores[matched, None]
    hits = energy(weights)
    misses = energy(ours.scores[lost]) + energy(theirs.scores[invented])
    box_noise = energy((ours.boxes[matched] - theirs.boxes[places]) * weights)
    score_noise = energy(ours.scores[matched] - theirs.scores[places])
    # Each side's detections count, so a pair counts twice.
    agreement = 2 * hits / (2 * hits + misses) if misses else 1.0
    boxes = energy(ours.boxes[matched] * weights), box_noise, agreement, -1, -1
    scores = energy(ours.scores), score_noise + misses / 2, agreement, -1, -1
    return [boxes, scores, scores, scores]
