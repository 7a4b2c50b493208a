"""The caller's own score of a source and its result."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from quant.api.report import MetricScores
from quant.backends.litert.runtime import runnable_model, scratch_file
from quant.ir.graph import Model

# The score of a .tflite file, higher for better. It runs in the caller's process.
OwnMetric = Callable[[Path], float]


def float_score(metric: OwnMetric, model: Model) -> float:
    with scratch_file(runnable_model(model)) as path:
        return metric(path)


def own_scores(metric: OwnMetric | None, model: Model, result: Path) -> MetricScores | None:
    if metric is None:
        return None
    return MetricScores(source=float_score(metric, model), quantized=metric(result))
