"""The engine's one entry point."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from quant.api.report import Comparison, DataSummary, ModelSummary, Report
from quant.api.requests import Compare, InspectData, InspectModel, Progress, Quantize, Request
from quant.data import describe
from quant.evaluate.own_metric import OwnMetric
from quant.inspection import compare, inspect_model
from quant.pipeline import quantize


def handle(
    request: Request, progress: Progress, metric: OwnMetric | None = None
) -> Report | Comparison | ModelSummary | DataSummary:
    with np.errstate(all="ignore"):  # values that are not finite are dealt with where they matter
        match request:
            case Quantize():
                return quantize(request, progress, metric)
            case Compare():
                return compare(request, progress, metric)
            case InspectModel():
                return inspect_model(request)
            case InspectData():
                return describe(Path(request.data))
