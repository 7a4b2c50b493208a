"""Splits the data into the samples that fit a model and those that judge it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quant.api.recipe import Recipe
from quant.api.report import CheckedOn, Finding, SampleSource
from quant.backends.litert.runtime import default_kernels
from quant.data import Samples, open_samples, synthetic_samples
from quant.data.findings import data_findings
from quant.ir.graph import Model
from quant.ir.grid import Array
from quant.ops.roles import is_streaming

HELD_SHARE = 0.1
SYNTHETIC_SAMPLES = 8
_MIN_TO_SPLIT = 10


@dataclass(frozen=True, eq=False)
class Extended(Samples):
    """A user's samples, and after the first `given` some that the engine made."""

    given: int = 0

    @classmethod
    def of(cls, samples: Samples, made: list[list[Array]]) -> Extended:
        count, labels = len(samples), samples.labels

        def read(index: int) -> list[Array]:
            return samples[index] if index < count else [x.copy() for x in made[index - count]]

        labels = None if labels is None else np.append(labels, [-1] * len(made))
        return cls(count + len(made), read, labels, samples.notes, given=count)


class Subset:
    """Some of a dataset's samples. `fitted` are those among them that a file was fitted to."""

    def __init__(
        self, samples: Samples, indices: Sequence[int] | None = None, fitted: Sequence[int] = ()
    ) -> None:
        self.samples = samples
        self.fitted = fitted
        self.indices = range(len(samples)) if indices is None else indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> list[Array]:
        return self.samples[self.indices[position]]

    @property
    def labels(self) -> Array | None:
        labels = self.samples.labels
        return None if labels is None else labels[list(self.indices)]

    @property
    def given(self) -> Array:
        """For each, whether it is the user's."""
        count = self.samples.given if isinstance(self.samples, Extended) else len(self.samples)
        return np.array(self.indices, int) < count

    def joined(self, other: Subset | None, count: int, in_order: bool) -> Subset:
        """These samples and, to make up the count, those that `other.spread` would pick last.

        A stream is continued instead: these are its end, and `other` its start.
        """
        own = set(self.indices)
        order = [] if other is None else other.indices if in_order else other._shuffled()
        extra = [index for index in order[::-1] if index not in own][: max(count - len(self), 0)]
        return Subset(self.samples, sorted({*own, *extra}), extra)

    def last(self, count: int) -> Subset:
        return Subset(self.samples, self.indices[-count:])

    def spread(self, count: int) -> Subset:
        """At most so many, picked at random with a fixed seed, since files are often sorted."""
        return Subset(self.samples, sorted(self._shuffled()[:count]))

    def most_telling_first(self) -> Subset:
        """Shuffled, after those that the engine made. Those that `joined` adds come early."""
        order, given = self._shuffled()[::-1], dict(zip(self.indices, self.given, strict=True))
        return Subset(self.samples, sorted(order, key=given.__getitem__))

    def _shuffled(self) -> list[int]:
        return [self.indices[place] for place in np.random.default_rng(0).permutation(len(self))]


# Samples by signature key.
Calls = dict[str | None, Subset]


@dataclass
class Workload:
    """`held_out` chooses among candidates. `judged` has those samples and more of the same data.

    The samples of the `ordered` signatures are the steps of one stream.
    """

    fit: Calls
    held_out: Calls
    judged: Calls
    evaluation: Calls
    synthetic: set[str | None]
    ordered: set[str | None]
    findings: list[Finding]
    self_written: bool = False  # by a language model that came with no data

    @property
    def check(self) -> Calls:
        """What the result is measured on."""
        return self.judged | self.evaluation

    def with_fit_samples(self, count: int) -> Calls:
        return {
            key: held.joined(self.fit.get(key), count, key in self.ordered)
            for key, held in self.held_out.items()
        }

    def in_order(self, key: str | None, samples: Samples) -> Workload:
        """With these samples as a signature's, split as a stream."""
        held = len(self.held_out[key]) / len(samples)
        fit, held_out = split(samples, held if held < 1 else 0, in_order=True)
        again = self.resplit(key, samples, fit.indices, held_out.indices)
        return replace(again, ordered=self.ordered | {key})

    def resplit(
        self, key: str | None, samples: Samples, fit: Sequence[int], held_out: Sequence[int]
    ) -> Workload:
        return replace(
            self,
            fit=self.fit | {key: Subset(samples, fit)},
            held_out=self.held_out | {key: Subset(samples, held_out)},
        )

    def checked_on(self, checked: Calls) -> CheckedOn:
        """The weakest source of any signature's samples."""
        calibrated = [key for key in checked if key not in self.evaluation]
        source: SampleSource = "eval_data"
        if self.synthetic:
            source = "synthetic"
        elif calibrated and self.self_written:
            source = "self_written"
        elif calibrated:
            apart = all(self.held_out[k].indices[0] not in self.fit[k].indices for k in calibrated)
            source = "held_out" if apart else "calibration"
        flags = [np.isin(one.indices, one.fitted)[one.given] for one in checked.values()]
        fitted = sum(int(flag.sum()) for flag in flags)
        count = sum(map(len, flags)) - fitted
        return CheckedOn(source=source, samples=count, calibration_samples=fitted)


def open_workload(
    model: Model, recipe: Recipe, data: str | None, eval_data: str | None, held_share: float
) -> Workload:
    calibration = open_samples(Path(data), model, recipe) if data else {}
    evaluation = (
        open_samples(Path(eval_data), model, recipe, "eval_data", calibration) if eval_data else {}
    )
    findings = data_findings(model, calibration, evaluation or None) if calibration else []
    fit: Calls = {}
    held_out: Calls = {}
    synthetic = set()
    for entry in model.entries():
        if samples := calibration.get(entry.index):
            fit[entry.key], held_out[entry.key] = split(samples, held_share, is_streaming(model))
        elif entry.index in evaluation:
            held_out[entry.key] = Subset(evaluation[entry.index])
        else:
            count = SYNTHETIC_SAMPLES if default_kernels(model) == "xnnpack" else 1
            held_out[entry.key] = Subset(synthetic_samples(model, entry, count))
            synthetic.add(entry.key)
    given = {e.key: Subset(evaluation[e.index]) for e in model.entries() if e.index in evaluation}
    ordered = set(held_out) if is_streaming(model) else set()
    return Workload(fit, held_out, held_out, given, synthetic, ordered, findings)


def split(samples: Samples, share: float, in_order: bool) -> tuple[Subset, Subset]:
    count = len(samples)
    if count < _MIN_TO_SPLIT or not share:
        return Subset(samples), Subset(samples)
    # A streaming model's samples are one sequence, so its end is held out.
    order = np.arange(count) if in_order else np.random.default_rng(0).permutation(count)
    fit, held_out = np.split(order, [count - round(count * share)])
    return Subset(samples, np.sort(fit).tolist()), Subset(samples, np.sort(held_out).tolist())
