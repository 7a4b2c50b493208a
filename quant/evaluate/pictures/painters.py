"""How each kind of output is shown."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from PIL import Image

from quant.api.report import Panel
from quant.evaluate.metrics.base import Metric, Outputs
from quant.evaluate.metrics.detections import SHOWN_SCORE, Detections
from quant.evaluate.metrics.scores import THRESHOLD, Mask, Scores
from quant.evaluate.pictures.canvas import CHANGED, PALETTE, Canvas, as_planes, image_of
from quant.evaluate.reading.structure import unjoined
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ir.grid import Array
from quant.ops.roles import filter_of, is_elementwise, live_operands

_MOST_MARKS = 30  # more would hide the picture
_LABEL_DISTANCE = 0.2
_MOST_FRACTION = 2.0  # a box that is given in fractions of the picture may overhang it

# Takes the sample as an image, and the outputs of the source and of the file. Gives two panels.
Painter = Callable[[Image.Image | None, Outputs, Outputs], list[Panel]]


def painter_for(metric: Metric, subgraph: Subgraph) -> Painter | None:
    output = subgraph.outputs[metric.part.place]
    if isinstance(metric, Detections):
        return partial(_boxes, metric) if metric.spread is None else None
    if metric.kind == "mask":
        return partial(_masks, metric) if metric.part.picks is None else None
    if isinstance(metric, Scores) and (cells := _anchor_cells(subgraph, output)) is not None:
        return partial(_anchors, metric, cells)
    if metric.kind == "values" and as_planes(output.shape):
        takes_image = any(as_planes(tensor.shape) for tensor in subgraph.inputs)
        return partial(_images, metric) if len(output.shape) == 4 and takes_image else None
    return None


def _colour(kind: float) -> str:
    return PALETTE[int(kind) % len(PALETTE)]


def _counted(count: int, noun: str, least: float) -> str:
    return f"{count or 'no'} {noun}{'s' * (count != 1)} over {least}"


def _boxes(metric: Detections, photo: Image.Image | None, *sides: Outputs) -> list[Panel]:
    if photo is None:
        return []
    decoded = [metric.final(metric.decode(outputs)) for outputs in sides]
    shown = [found.only(found.scores > SHOWN_SCORE) for found in decoded]
    in_fractions = max(found.boxes.max(initial=0) for found in shown) <= _MOST_FRACTION
    # TensorFlow's detectors have an output for the boxes alone: in fractions, with y first.
    order = [1, 0, 3, 2] if in_fractions and len(metric.places) > 1 else [0, 1, 2, 3]
    panels = []
    for found in shown:
        canvas = Canvas(photo)
        corners = found.boxes[:, order] / (1 if in_fractions else photo.size * 2)
        for row in reversed(range(len(corners))[:_MOST_MARKS]):
            kind = found.classes[row]
            canvas.box(corners[row], _colour(kind), f"{kind:.0f}: {found.scores[row]:.2f}")
        panels.append(canvas.panel(_counted(len(corners), "detection", SHOWN_SCORE)))
    return panels


def _anchors(
    metric: Scores, cells: Array, photo: Image.Image | None, *sides: Outputs
) -> list[Panel]:
    """The anchors' sizes are in the user's code, so a score is shown where its anchor lies."""
    if photo is None:
        return []
    positions = np.arange(len(cells)).reshape(sides[0][metric.part.place].shape)
    centres = cells[metric.part.of([positions] * len(sides[0]))[:, 0]]
    panels = []
    for outputs in sides:
        canvas, scores = Canvas(photo), metric.chances(metric.part.of(outputs)).max(axis=1)
        firing = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > THRESHOLD)]
        for rank, row in reversed(list(enumerate(firing[:_MOST_MARKS]))):
            distances = np.abs(centres[firing[:rank]] - centres[row]).max(axis=1)
            is_peak = (distances > _LABEL_DISTANCE).all()
            canvas.spot(centres[row], PALETTE[0], f"{scores[row]:.2f}" if is_peak else "")
        caption = _counted(len(firing), "anchor", THRESHOLD)
        panels.append(canvas.panel(f"{caption}; the best has {scores.max():.2f}"))
    return panels


def _anchor_cells(subgraph: Subgraph, output: Tensor) -> Array | None:
    """For each value of an output, the x and y of the cell of a feature map that gave it."""
    if not output.is_static:
        return None
    cells = np.full((output.size, 2), np.nan)
    positions = np.arange(output.size).reshape(output.shape)
    for places in _feature_maps(subgraph.producers(), output, positions):
        _, height, width, _ = places.shape
        if min(height, width) == 1 and places.size == output.size:
            return None  # a classifier's head, or a sequence
        _, y, x, _ = np.indices(places.shape)
        cells[places] = np.stack([(x + 0.5) / width, (y + 0.5) / height], axis=-1)
    return None if np.isnan(cells).any() else cells


def _feature_maps(producers: dict[Tensor, Op], tensor: Tensor, places: Array) -> Iterator[Array]:
    """Where the values of each convolution lie in the output, given where the tensor's do."""
    if (op := producers.get(tensor)) is None:
        return
    if filter_of(op):
        yield from [places] if places.ndim == 4 else []
        return
    alike = [(operand, places) for operand in live_operands(op) if operand.shape == places.shape]
    for operand, picked in alike[:1] if is_elementwise(op) else unjoined(op, places):
        yield from _feature_maps(producers, operand, picked)


def _masks(metric: Metric, photo: Image.Image | None, *sides: Outputs) -> list[Panel]:
    expected, found = (_class_map(metric, outputs) for outputs in sides)
    if expected.ndim != 2 or found.shape != expected.shape:
        return []
    photo = photo or Image.new("RGB", expected.shape[::-1], "grey")
    canvases = Canvas(photo), Canvas(photo)
    for canvas, classes in zip(canvases, (expected, found), strict=True):
        for place, colour in enumerate(PALETTE):
            canvas.tint((classes > 0) & ((classes - 1) % len(PALETTE) == place), colour, 0.55)
    changed = expected != found
    canvases[1].tint(changed, CHANGED, 0.85)
    return [
        canvases[0].panel(f"{(expected > 0).mean():.1%} of the pixels are marked"),
        canvases[1].panel(f"{changed.mean():.1%} of the pixels changed, in red"),
    ]


def _class_map(metric: Metric, outputs: Outputs) -> Array:
    """A class for each pixel, where 0 is the background."""
    values = outputs[metric.part.place]
    if isinstance(metric, Mask):
        chances = metric.chances(metric.part.of(outputs))
        classes = chances.argmax(axis=1)
        if metric.rarity is None:  # each channel has a threshold of its own
            classes = (classes + 1) * (chances.max(axis=1) > THRESHOLD)
        values = classes.reshape(np.delete(values.shape, metric.part.axis))
    return values.squeeze().astype(np.int64)


def _images(metric: Metric, _: Image.Image | None, *sides: Outputs) -> list[Panel]:
    """Both are on the source's scale, so that a change of brightness shows."""
    expected, found = (outputs[metric.part.place].astype(np.float64) for outputs in sides)
    low, high = float(expected.min()), float(expected.max())
    ours, theirs = image_of(expected, (low, high)), image_of(found, (low, high))
    if not ours or not theirs or found.shape != expected.shape:
        return []
    error = np.abs(found - expected)
    return [
        Canvas(ours).panel(f"from {low:.3g} to {high:.3g}"),
        Canvas(theirs).panel(
            f"off by {error.mean():.2g} on average, and {error.max():.2g} at most"
        ),
    ]
