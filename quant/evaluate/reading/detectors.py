"""Recognises the two forms in which detectors give boxes and scores together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quant.evaluate.metrics.base import Metric, Outputs
from quant.evaluate.metrics.detections import Anchored, Detections, Listed, box_format
from quant.evaluate.reading.evidence import MANY_ROWS, Evidence
from quant.evaluate.reading.kinds import as_scores, as_values, attached
from quant.ir.grid import Array

_BOX = 4
_MOST_COLUMNS = 512
_BEST_ROWS = 256


def anchored(seen: Evidence) -> list[Metric]:
    """A row for each anchor, with a box and then scores, and maybe key points or a mask's code."""
    if seen.rows < MANY_ROWS or not _BOX < seen.width < 4 * _MOST_COLUMNS or seen.is_ragged:
        return []
    rare = seen.rare_scores
    if not rare[_BOX] or rare[:2].all() or seen.is_distribution:
        return []
    end = _BOX + int(np.append(seen.bounded[_BOX:], False).argmin())
    scores, boxes = seen.only(np.arange(_BOX, end)), seen.only(np.arange(_BOX))
    objectness = scores.has_objectness
    assumed = "each row has a box and then scores"
    gate = as_scores(seen.only(np.array([_BOX])) if objectness else scores, assumed)
    guides: list[Metric] = [replace(gate, kind="detections"), attached(boxes, gate)]
    if objectness:
        guides.append(attached(seen.only(np.arange(_BOX + 1, end)), gate))
    extras = [attached(seen.only(np.arange(end, seen.width)), gate)] if end < seen.width else []
    confidence = np.concatenate([gate.confidence(outputs) for outputs in seen.results])
    best = np.argsort(-confidence, kind="stable")[:_BEST_ROWS]
    likeliest = np.concatenate(boxes.samples)[best]
    if (format := box_format(likeliest)) is None:
        return guides + extras
    matched = Detections(
        kind="detections",
        part=seen.part,
        assumed=assumed,
        decode=Anchored(boxes.part, scores.part, format, objectness),
        outputs=(seen.part.place,),
        extent=_extent(likeliest),
        suppresses=True,
        guides=tuple(guides),
    )
    return [matched, *extras]


def listed(seen: dict[int, Evidence], results: Sequence[Outputs]) -> Detections | None:
    """Outputs with a row for each detection that the graph kept, best first."""
    layout = _layout(seen, results)
    if layout is None:
        return None
    tables = [layout.table(outputs)[0] for outputs in results]
    rows = np.concatenate(tables)
    if not len(rows):
        return None
    whole = (rows == np.rint(rows)).all(axis=0)
    score = _score_column(tables, ~whole)
    if score is None:
        return None
    scores = rows[:, score]
    low, high = (0.0, 1.0) if -1 <= scores.min() <= scores.max() <= 1 else _span(scores)
    real = rows[scores > low]
    others = [column for column in np.flatnonzero(~whole).tolist() if column != score]
    labels = sorted(np.flatnonzero(whole).tolist(), key=lambda c: _label_rank(real[:, c]))
    format = box_format(real[:, others])
    lowest = (real[:, score].min(initial=high) - low) / (high - low)
    layout = replace(
        layout,
        score=score,
        score_range=(low, high),
        threshold=lowest if len(real) >= MANY_ROWS else min(lowest, 0.5),
        label=labels[0] if labels else None,
        others=tuple(others),
        format=format,
    )
    spread = np.maximum(real[:, others].std(axis=0), 1e-3 * np.abs(real[:, others]).max(initial=0))
    floats = [place for place in layout.widths if results[0][place].dtype.kind == "f"]
    return Detections(
        kind="detections",
        part=seen[next(iter(layout.widths))].part,
        assumed="the graph picks its rows by their scores",
        decode=layout,
        outputs=(*layout.widths, *([] if layout.count is None else [layout.count])),
        extent=_extent(real[:, others]),
        spread=None if format else spread + 1e-30,
        guides=tuple(guide for place in floats for guide in as_values(seen[place], "")),
    )


def _layout(seen: dict[int, Evidence], results: Sequence[Outputs]) -> Listed | None:
    fullest = max(results, key=lambda outputs: sum(outputs[place].size for place in seen))
    shapes = {place: [n for n in fullest[place].shape if n != 1] for place in seen}
    lengths = [shape[0] for shape in shapes.values() if shape]
    if not lengths:
        return None
    length = max(lengths, key=lengths.count)
    widths = {p: fullest[p].size // length for p, s in shapes.items() if s[:1] == [length]}
    widths = {place: width for place, width in widths.items() if 0 < width <= _MOST_COLUMNS}

    def counts(place: int) -> bool:
        values = np.concatenate([outputs[place] for outputs in results], axis=None)
        return bool(np.isin(values, np.arange(length + 1)).all())

    count = next((p for p, shape in shapes.items() if not shape and counts(p)), None)
    return Listed(widths=widths, count=count) if sum(widths.values()) > 1 else None


def _score_column(tables: list[Array], real: Array) -> int | None:
    """The one by which rows are sorted. Suppression class by class sorts only most of them."""
    steps = np.concatenate([np.diff(table, axis=0) for table in tables])
    falls, rises = (steps < 0).sum(axis=0), (steps > 0).sum(axis=0)
    sortedness = real * (falls - 4 * rises)
    return int(sortedness.argmax()) if sortedness.max() > 0 else None


def _extent(boxes: Array) -> float:
    return float(np.quantile(np.abs(boxes), 0.98)) if boxes.size else 1.0


def _span(values: Array) -> tuple[float, float]:
    return float(values.min() - 0.1 * np.ptp(values)), float(values.max() + 0.1 * np.ptp(values))


def _label_rank(values: Array) -> tuple[bool, float]:
    """Of the whole numbers in a row, the class varies, and is smaller than an anchor's index."""
    return len(np.unique(values)) < 2, float(values.max(initial=0))
