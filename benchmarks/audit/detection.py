"""Decodes detectors' outputs as their publishers do, and matches detections."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from benchmarks.audit.program import Array, Run
from benchmarks.audit.tasks import Task, sigmoid

YOLO_THRESHOLD, YOLO_SUPPRESSION = 0.25, 0.45  # Ultralytics' defaults
BLAZE_THRESHOLD, BLAZE_SUPPRESSION = 0.5, 0.3  # MediaPipe's
BLAZE_FAINT = 0.2  # fainter finds of the float model are taken for background
# Of the box's size, as in PCK. At 0.1 the float models miss 5 to 18% of their own points when
# the picture moves by five pixels.
KEYPOINT_TOLERANCE = 0.2
YOLO_FASTEST_ANCHORS = {
    26: ((12, 18), (37, 49), (52, 132)),
    13: ((115, 73), (119, 199), (242, 238)),
}


@dataclass(frozen=True)
class Boxes:
    """A row is centre x, centre y, width, height and any key points, as parts of the picture."""

    rows: Array
    classes: Array
    scores: Array

    def __getitem__(self, chosen: Any) -> Boxes:
        return Boxes(self.rows[chosen], self.classes[chosen], self.scores[chosen])

    def overlaps(self, other: Boxes) -> Array:
        """The IoU of each pair, and 0 between classes."""
        ours, theirs = self.rows[:, None, :4], other.rows[None, :, :4]
        low = np.maximum(*(box[..., :2] - box[..., 2:] / 2 for box in (ours, theirs)))
        high = np.minimum(*(box[..., :2] + box[..., 2:] / 2 for box in (ours, theirs)))
        shared = (high - low).clip(0).prod(-1)
        union = ours[..., 2:].prod(-1) + theirs[..., 2:].prod(-1) - shared
        return np.asarray(shared / union.clip(1e-12) * (self.classes[:, None] == other.classes))

    def suppressed(self, threshold: float, limit: float, blend: bool = False) -> Boxes:
        """Greedy suppression among the best 300. `blend` averages what a box suppresses into it."""
        best = self[np.flatnonzero(self.scores >= threshold)]
        best = best[np.argsort(-best.scores, kind="stable")[:300]]
        close, free, kept = best.overlaps(best) > limit, np.ones(len(best.scores), bool), []
        for index in range(len(free)):
            if free[index]:
                group = free & close[index]
                if blend and group.any():
                    best.rows[index] = np.average(best.rows[group], 0, best.scores[group])
                free &= ~group
                kept.append(index)
        return best[np.array(kept, int)]


def f1(found: Boxes, truth: Boxes, fits: Array) -> tuple[float, float]:
    """Each true box is matched once, best detection first, and is worth its probability."""
    worth, earned = truth.scores.astype(np.float64), 0.0
    for candidates in fits:
        if (worth * candidates).any():
            match = (worth * candidates).argmax()
            earned, worth[match] = earned + worth[match], 0
    return 2 * earned, len(found.scores) + float(truth.scores.sum())


def labelled(decode: Callable[[list[Array]], Boxes]) -> Task:
    """F1 at the usual threshold. Average precision would not see scores that shrink together."""

    def use(run: Run, picture: Array) -> Boxes:
        return decode(run(picture)).suppressed(YOLO_THRESHOLD, YOLO_SUPPRESSION)

    def measure(found: Boxes, _: Boxes, truth: Boxes) -> tuple[float, float]:
        overlaps = found.overlaps(truth)
        earned, possible = np.mean([f1(found, truth, overlaps >= iou) for iou in (0.5, 0.75)], 0)
        return earned, possible

    return Task({"F1 at IoU 0.5 and 0.75": measure}, use)


def yolo_v5(outputs: list[Array]) -> Boxes:
    rows = outputs[0][0]
    rows = rows[rows[:, 4] >= YOLO_THRESHOLD]
    return Boxes(rows[:, :4], rows[:, 5:].argmax(-1), rows[:, 4] * rows[:, 5:].max(-1))


def yolo_fastest(outputs: list[Array]) -> Boxes:
    decoded = []
    for head in outputs:
        side = head.shape[1]
        cells = head.reshape(side, side, 3, -1)
        y, x, anchor = np.nonzero(sigmoid(cells[..., 4]) >= YOLO_THRESHOLD)
        logits = cells[y, x, anchor]
        rows = sigmoid(logits)
        rows[:, :2] = (rows[:, :2] + np.stack([x, y], -1)) / side
        sizes = np.array(YOLO_FASTEST_ANCHORS[side])[anchor] / 416
        rows[:, 2:4] = np.exp(logits[:, 2:4].clip(max=10)) * sizes
        decoded.append(rows)
    return yolo_v5([np.concatenate(decoded)[None]])


@cache
def _anchors(grids: tuple[tuple[int, int], ...]) -> Array:
    centres = [(np.indices((side, side))[::-1].reshape(2, -1).T + 0.5) / side for side, _ in grids]
    return np.concatenate(
        [np.repeat(cells, grid[1], 0) for cells, grid in zip(centres, grids, strict=True)]
    )


def blaze(pixels: int, *grids: tuple[int, int]) -> Task:
    """MediaPipe's detectors. A grid is the cells to a side and the anchors to a cell."""

    def use(run: Run, picture: Array) -> tuple[Boxes, Boxes]:
        offsets, logits = run(picture)
        points = offsets[0].reshape(offsets.shape[1], -1, 2) / pixels
        points[:, np.arange(points.shape[1]) != 1] += _anchors(grids)[:, None]
        boxes = Boxes(
            points.reshape(len(points), -1), np.zeros(len(points)), sigmoid(logits.ravel())
        )
        found = boxes.suppressed(BLAZE_THRESHOLD, BLAZE_SUPPRESSION, blend=True)
        faint = boxes.suppressed(BLAZE_FAINT, BLAZE_SUPPRESSION, blend=True)
        faint = faint[faint.scores < BLAZE_THRESHOLD]
        both = (
            np.concatenate(pair)
            for pair in zip(vars(found).values(), vars(faint).values(), strict=True)
        )
        return found, Boxes(*both)

    def boxes(
        answer: tuple[Boxes, Boxes], reference: tuple[Boxes, Boxes], _: Any
    ) -> tuple[float, float]:
        return f1(answer[0], reference[1], answer[0].overlaps(reference[1]) >= 0.5)

    def points(
        answer: tuple[Boxes, Boxes], reference: tuple[Boxes, Boxes], _: Any
    ) -> tuple[float, float]:
        ours, theirs = np.nonzero(answer[0].overlaps(reference[0]) >= 0.5)
        found, right = answer[0].rows[ours], reference[0].rows[theirs]
        distances = np.hypot(*((found - right)[:, start::2] for start in (4, 5)))
        near = distances <= KEYPOINT_TOLERANCE * right[:, 2:4].max(-1, keepdims=True)
        return near.sum(), near.size

    return Task({"expected F1": boxes, "key points in place": points}, use)
