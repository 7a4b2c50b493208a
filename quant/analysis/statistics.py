"""A model's statistics, and the ranges that a recipe's method reads from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from quant.analysis.bodies import body_inputs
from quant.analysis.extremes import TAIL_SAMPLES, Extremes, measure_extremes, table_extremes
from quant.analysis.histograms import Counts, histogram_range, measure_histograms
from quant.analysis.ranges import Ranges
from quant.analysis.visible import visible_ranges
from quant.api.recipe import Recipe
from quant.data.workload import Calls, Subset
from quant.ir.graph import Model, Tensor
from quant.ir.grid import EVERYTHING, Range, clip_range

HISTOGRAM_METHODS = ("percentile", "mse", "mse-max-frequency", "mse-symmetric")
# Histograms that choose ranges see every sample. Those that are only shown see a few.
_VALUES_TO_CHOOSE, _VALUES_TO_SHOW, _VALUES_TRACED = 1 << 16, 1 << 10, 1 << 22


@dataclass
class Statistics:
    """What a model's activations were seen to hold."""

    extremes: dict[Tensor, Extremes] = field(default_factory=dict)
    histograms: dict[Tensor, Counts] = field(default_factory=dict)

    @property
    def spans(self) -> dict[Tensor, Range]:
        return {tensor: extremes.range for tensor, extremes in self.extremes.items()}

    def merged(self, other: Statistics) -> Statistics:
        """The statistics of both sets of samples together."""
        merged = Statistics(self.extremes | other.extremes, self.histograms | other.histograms)
        for tensor in self.extremes.keys() & other.extremes.keys():
            merged.extremes[tensor] = self.extremes[tensor].merged(other.extremes[tensor])
        for tensor in self.histograms.keys() & other.histograms.keys():
            merged.histograms[tensor] = self.histograms[tensor].merged(other.histograms[tensor])
        return merged


@dataclass(frozen=True)
class Wanted:
    """What to measure. Calibration sees no more of the recipe, so this can key its cache."""

    tail_samples: int = TAIL_SAMPLES
    histograms: bool = False
    bodies: bool = False
    may_settle: bool = False

    @classmethod
    def by(cls, recipe: Recipe) -> Wanted:
        return cls(
            tail_samples=1 if recipe.effort == "fast" else TAIL_SAMPLES,
            histograms=recipe.activations.method in HISTOGRAM_METHODS,
            bodies=recipe.has_integer_ops,
            may_settle=recipe.effort == "fast" and recipe.activations.method == "auto",
        )


def calibrate(
    model: Model, calls: Calls, wanted: Wanted, threads: int, progress: Callable[[float], None]
) -> Statistics:
    statistics = Statistics()
    for entry in model.entries():
        if (samples := calls.get(entry.key)) is not None:
            found = _measure(model, entry.index, samples, wanted, threads, progress)
            statistics = statistics.merged(found)
    return statistics


def _measure(
    model: Model,
    index: int,
    samples: Subset,
    wanted: Wanted,
    threads: int,
    progress: Callable[[float], None],
) -> Statistics:
    """The statistics of one subgraph, and of the loops and branches in it."""
    depth, may_settle = wanted.tail_samples, wanted.may_settle
    found = Statistics(
        measure_extremes(model, index, samples, depth, threads, progress, may_settle)
    )
    found.extremes |= table_extremes(model.subgraphs[index], found.extremes)
    found.extremes |= _over_all_steps(found.extremes)
    if wanted.histograms:
        spans = found.spans
        found.histograms = measure_histograms(
            model, index, samples, spans, _VALUES_TO_CHOOSE, threads
        )
    for body, inputs in body_inputs(model, index, samples) if wanted.bodies else ():
        found = found.merged(_measure(body, 0, inputs, wanted, 1, lambda _: None))
    return found


def shown_histograms(
    model: Model, calls: Calls, spans: Mapping[Tensor, Range]
) -> dict[Tensor, Counts]:
    histograms: dict[Tensor, Counts] = {}
    for entry in (entry for entry in model.entries() if entry.key in calls):
        own = {tensor: spans[tensor] for tensor in entry.subgraph.tensors() if tensor in spans}
        affordable = _VALUES_TRACED // (sum(tensor.size + 2000 for tensor in own) + 1)
        samples = calls[entry.key].spread(min(max(affordable, 2), 16))
        histograms |= measure_histograms(model, entry.index, samples, own, _VALUES_TO_SHOW, 1)
    return histograms


def _over_all_steps(extremes: dict[Tensor, Extremes]) -> dict[Tensor, Extremes]:
    """What one step of a loop has seen, another may see. Alone, each has too few values."""
    keys = {t: (t.step_of, t.shape, t.open_shape) for t in extremes if t.step_of}
    pooled: dict[object, Extremes] = {}
    for tensor, key in keys.items():
        pooled[key] = pooled[key].merged(extremes[tensor]) if key in pooled else extremes[tensor]
    return {tensor: pooled[key] for tensor, key in keys.items()}


def visible_in(
    model: Model, extremes: Mapping[Tensor, Extremes], known: Mapping[Tensor, Range], recipe: Recipe
) -> dict[Tensor, Range]:
    reach = 2.0 if recipe.scheme == "w8a16" or (recipe.activations.num_bits or 8) > 8 else 1.0
    return {
        tensor: limits
        for subgraph in model.subgraphs
        for tensor, limits in visible_ranges(subgraph, extremes, known, reach).items()
        if limits != EVERYTHING
    }


def ranges_by_method(
    statistics: Statistics, visible: Mapping[Tensor, Range], recipe: Recipe
) -> Ranges:
    method = recipe.activations.method
    bits = recipe.activations.num_bits or (16 if recipe.scheme == "w8a16" else 8)
    spans = {}
    for tensor, extremes in statistics.extremes.items():
        span = extremes.range
        if method == "average-min-max":
            span = extremes.mean_low, extremes.mean_high
        elif method in HISTOGRAM_METHODS and tensor in statistics.histograms:
            span = histogram_range(statistics.histograms[tensor], method, 2**bits - 1)
        spans[tensor] = clip_range(span, visible.get(tensor, EVERYTHING))
    return Ranges(spans, visible)
