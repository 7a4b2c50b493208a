"""Saves statistics, so that another job on the same model and data need not measure them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from quant.analysis.extremes import Extremes
from quant.analysis.histograms import Counts
from quant.analysis.statistics import Statistics, Wanted
from quant.api.recipe import Recipe
from quant.data.workload import Calls
from quant.ir.graph import Model
from quant.system.cache import cache_file, stored, storing


class _Saved(msgspec.Struct, array_like=True):
    """Tensors go by their position in the model, and arrays as their bytes."""

    extremes: dict[int, tuple[int, bytes, bytes, int, float, float, float | None]]
    histograms: dict[int, tuple[float, float, bytes]]


def encode(statistics: Statistics, model: Model) -> bytes:
    saved = _Saved({}, {})
    for place, tensor in enumerate(model.tensors()):
        if seen := statistics.extremes.get(tensor):
            ends = seen.lows.astype("<f4").tobytes(), seen.highs.astype("<f4").tobytes()
            figures = seen.samples, seen.mean_low, seen.mean_high, seen.weakest_peak
            saved.extremes[place] = len(seen.lows), *ends, *figures
        if counted := statistics.histograms.get(tensor):
            counts = counted.counts.astype("<i8").tobytes()
            saved.histograms[place] = counted.low, counted.high, counts
    return msgspec.msgpack.encode(saved)


def decode(content: bytes, model: Model) -> Statistics:
    saved, tensors = msgspec.msgpack.decode(content, type=_Saved), model.tensors()
    statistics = Statistics()
    for place, (rows, lows, highs, samples, low, high, peak) in saved.extremes.items():
        ends = [np.frombuffer(raw, "<f4").reshape(rows, -1) for raw in (lows, highs)]
        statistics.extremes[tensors[place]] = Extremes(ends[0], ends[1], samples, low, high, peak)
    for place, (low, high, counts) in saved.histograms.items():
        statistics.histograms[tensors[place]] = Counts(low, high, np.frombuffer(counts, "<i8"))
    return statistics


@dataclass(frozen=True)
class StatisticsCache:
    """`inputs` are the model's and the data's files, and `recipe` says how they are read."""

    folder: Path
    inputs: list[Path]
    recipe: Recipe

    def get(
        self, model: Model, calls: Calls, wanted: Wanted, measure: Callable[[], Statistics]
    ) -> Statistics:
        graph = [op.kind for op in model.ops()], [(t.name, t.shape) for t in model.tensors()]
        samples = [(key, list(subset.indices)) for key, subset in calls.items()]
        recipe = self.recipe
        settings = graph, samples, wanted, recipe.preprocess, recipe.signature, recipe.inputs
        path = cache_file(self.folder, "statistics", self.inputs, settings)
        # The cache may be emptied, or full, at any time.
        with suppress(OSError):
            if kept := stored(path):
                return decode(kept.read_bytes(), model)
        statistics = measure()
        with suppress(OSError), storing(path) as file:
            file.write(encode(statistics, model))
        return statistics
