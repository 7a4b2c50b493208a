"""Task metrics, by the name that a case gives. Each takes the outputs and the ground truth."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from quant.ir.grid import Array

FACE_PIXELS = 128
FACE_GRIDS = ((16, 2), (8, 6))  # cells to a side, and anchors to a cell


def top_1(outputs: list[Array], truth: Array) -> float:
    return float(np.mean(outputs[0].argmax(-1) == truth))


def wake_word(outputs: list[Array], truth: Array) -> float:
    """Class 0 is the word; windows with a negative label hold part of it and are left out."""
    return float(np.mean(((outputs[0].argmax(-1) == 0) == (truth == 0))[truth >= 0]))


def pair_spearman(outputs: list[Array], truth: Array) -> float:
    """Rows 2i and 2i + 1 are a pair, and their cosine is ranked against its score."""
    from scipy.stats import spearmanr

    units = _units(outputs[0])
    return float(spearmanr((units[::2] * units[1::2]).sum(-1), truth[::2]).statistic)


def nearest_neighbour(outputs: list[Array], truth: Array) -> float:
    """The share of embeddings whose nearest other one is of their class."""
    cosines = _units(outputs[0]) @ _units(outputs[0]).T
    np.fill_diagonal(cosines, -2)
    return float(np.mean(truth[cosines.argmax(-1)] == truth))


def _units(vectors: Array) -> Array:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12))


def mask_iou(outputs: list[Array], truth: Array) -> float:
    found = outputs[0].reshape(truth.shape) > 0.5
    return float(np.mean((found & truth).sum((1, 2)) / (found | truth).sum((1, 2))))


def face_recall(outputs: list[Array], truth: Array) -> float:
    """The share of reference boxes that a detection overlaps by half, after suppression."""
    anchors = np.concatenate(
        [
            np.repeat((np.indices((side, side))[::-1].reshape(2, -1).T + 0.5) / side, count, 0)
            for side, count in FACE_GRIDS
        ]
    )
    hits = 0
    for regressors, logits, reference in zip(outputs[0], outputs[1][..., 0], truth, strict=True):
        boxes = regressors[:, :4] / FACE_PIXELS + np.pad(anchors, ((0, 0), (0, 2)))
        kept: list[Array] = []
        for index in np.argsort(-logits, kind="stable")[: np.count_nonzero(logits >= 0)]:
            if all(_box_iou(boxes[index], box) <= 0.3 for box in kept):
                kept.append(boxes[index])
        hits += any(_box_iou(box, reference) >= 0.5 for box in kept)
    return hits / len(truth)


def _box_iou(one: Array, other: Array) -> float:
    """Boxes are centre x, centre y, width and height."""
    low = np.maximum(one[:2] - one[2:] / 2, other[:2] - other[2:] / 2)
    high = np.minimum(one[:2] + one[2:] / 2, other[:2] + other[2:] / 2)
    shared = (high - low).clip(0).prod()
    return float(shared / max(one[2:].prod() + other[2:].prod() - shared, 1e-12))


METRICS: dict[str, Callable[[list[Array], Array], float]] = {
    "top-1 accuracy": top_1,
    "wake word or not, accuracy": wake_word,
    "Spearman correlation": pair_spearman,
    "nearest-neighbour accuracy": nearest_neighbour,
    "mean person IoU": mask_iou,
    "recall of the reference box": face_recall,
}
CLASSIFYING = (top_1, wake_word)
