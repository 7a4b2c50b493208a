"""Splits the data into the samples that fit a model and those that judge it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quant.api.recipe import Recipe
from quant.api.report import CheckedOn, Finding
from quant.backends.litert.runtime import default_kernels
from quant.data import Samples, open_samples, synthetic_samples
from quant.data.findings import data_findings
from quant.ir.graph import Model
from quant.ir.grid import Array
from quant.ops.roles import is_streaming

SYNTHETIC_SAMPLES = 8
_MIN_TO_SPLIT = 10


class Subset:
    """Some of a dataset's samples."""

    def __init__(self, samples: Samples, indices: Sequence[int] | None = None) -> None:
        self.samples = samples
        self.indices = range(len(samples)) if indices is None else indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> list[Array]:
        return self.samples[self.indices[position]]

    @property
    def labels(self) -> Array | None:
        labels = self.samples.labels
        return None if labels is None else labels[list(self.indices)]

    def joined(self, other: Subset | None, count: int) -> Subset:
        """These samples and, to make up the count, those that `other.spread` would pick last."""
        extra = other._shuffled()[::-1][: max(count - len(self), 0)] if other else ()
        return Subset(self.samples, sorted({*self.indices, *extra}))

    def spread(self, count: int) -> Subset:
        """At most so many, picked at random with a fixed seed, since files are often sorted."""
        return Subset(self.samples, sorted(self._shuffled()[:count]))

    def _shuffled(self) -> list[int]:
        return [self.indices[place] for place in np.random.default_rng(0).permutation(len(self))]


# Samples by signature key.
Calls = dict[str | None, Subset]


@dataclass
class Workload:
    """`held_out` chooses among candidates, and `check` measures the result."""

    fit: Calls
    held_out: Calls
    check: Calls
    checked_on: CheckedOn
    findings: list[Finding]

    def with_fit_samples(self, count: int) -> Calls:
        return {key: held.joined(self.fit.get(key), count) for key, held in self.held_out.items()}


def open_workload(
    model: Model, recipe: Recipe, data: str | None, eval_data: str | None, held_share: float
) -> Workload:
    calibration = open_samples(Path(data), model, recipe) if data else {}
    evaluation = open_samples(Path(eval_data), model, recipe) if eval_data else {}
    findings = data_findings(model, calibration, evaluation or None) if calibration else []
    fit: Calls = {}
    held_out: Calls = {}
    check: Calls = {}
    sources = []
    for entry in model.entries():
        if samples := calibration.get(entry.index):
            fit[entry.key], held_out[entry.key] = _split(samples, held_share, is_streaming(model))
            source = "held_out" if len(samples) >= _MIN_TO_SPLIT and held_share else "calibration"
        elif entry.index in evaluation:
            held_out[entry.key] = Subset(evaluation[entry.index])
        else:
            count = SYNTHETIC_SAMPLES if default_kernels(model) == "xnnpack" else 1
            held_out[entry.key], source = (
                Subset(synthetic_samples(model, entry, count)),
                "synthetic",
            )
        check[entry.key] = held_out[entry.key]
        if entry.index in evaluation:
            check[entry.key], source = Subset(evaluation[entry.index]), "eval_data"
        sources.append(source)
    weakest = min(sources, key=["synthetic", "calibration", "held_out", "eval_data"].index)
    checked_on = CheckedOn(source=weakest, samples=sum(map(len, check.values())))  # type: ignore[arg-type]
    return Workload(fit, held_out, check if evaluation else held_out, checked_on, findings)


def _split(samples: Samples, share: float, in_order: bool) -> tuple[Subset, Subset]:
    count = len(samples)
    if count < _MIN_TO_SPLIT or not share:
        return Subset(samples), Subset(samples)
    # A streaming model's samples are one sequence, so its end is held out.
    order = np.arange(count) if in_order else np.random.default_rng(0).permutation(count)
    fit, held_out = np.split(order, [count - round(count * share)])
    return Subset(samples, np.sort(fit).tolist()), Subset(samples, np.sort(held_out).tolist())
