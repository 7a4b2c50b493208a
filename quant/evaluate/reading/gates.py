"""Finds the values that are read only where a score is high, as a detector's boxes are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from quant.evaluate.metrics.base import Metric
from quant.evaluate.metrics.scores import ANCHOR_FLIP_COST, Scores
from quant.evaluate.metrics.values import Values
from quant.evaluate.reading.evidence import MANY_ROWS, Evidence
from quant.evaluate.reading.kinds import attached

_MOST_COLUMNS = 256  # more are features for another model


class Reading(NamedTuple):
    """The likely kinds of one part of an output. A `settled` one is never read another way."""

    seen: Evidence
    metrics: Sequence[Metric]
    settled: bool = False


def gated(readings: list[Reading]) -> list[Metric]:
    """All the metrics, where a part with a row for each of another's rare scores follows those."""
    gates = [(*found, reading) for reading in readings if (found := _gate(reading))]
    metrics: list[Metric] = []
    for reading in readings:
        seen = reading.seen
        alike = [gate for gate in gates if gate[2].seen.rows == seen.rows]
        if not alike or reading.settled or any(reading is gate[2] for gate in alike):
            metrics += reading.metrics
            continue
        _, gate, owner = min(alike, key=lambda gate: gate[0])
        plain = seen.origin == "linear" or any(m.kind == "values" for m in reading.metrics)
        follows = plain or owner.seen.part.place == seen.part.place
        fits = seen.width < _MOST_COLUMNS and _same_rows(seen, owner.seen)
        metrics += [attached(seen, gate)] if follows and fits else reading.metrics
    followed = {metric.gate for metric in metrics if isinstance(metric, Values)}
    return [
        replace(m, flip_cost=ANCHOR_FLIP_COST) if isinstance(m, Scores) and m in followed else m
        for m in metrics
    ]


def _gate(reading: Reading) -> tuple[float, Metric] | None:
    """The metric of scores that pick a few of many rows, and how high they are on average."""
    seen, metric = reading.seen, reading.metrics[0]
    if metric.kind not in ("scores", "classes") or seen.rows < MANY_ROWS or seen.is_ragged:
        return None
    if metric.part.columns is not None and seen.origin == "linear":
        return None  # its low columns may be offsets
    found = [metric.confidence(outputs) for outputs in seen.results[:4]]
    confidence = np.concatenate([rows for rows in found if rows is not None] or [np.ones(1)])
    return (float(confidence.mean()), metric) if np.median(confidence) < 0.25 else None


def _same_rows(first: Evidence, second: Evidence) -> bool:
    pairs = zip(first.samples, second.samples, strict=True)
    return not first.is_ragged and all(len(ours) == len(theirs) for ours, theirs in pairs)
