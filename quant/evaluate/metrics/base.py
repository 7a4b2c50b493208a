"""What all ways of judging an output share.

Every metric gives a `loss`: the share of its task that a file is expected to lose, so that 0.01
is a point of accuracy, overlap or explained variance. Verdicts, searches and fits all use it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from quant.api.recipe import Kind
from quant.ir.grid import Array

Outputs = Sequence[Array]

_BATCHES = 32  # neighbouring samples may be alike, so the standard error is taken over runs
_Z_90 = 1.645
# Changed decisions are rare. They outweigh the smooth estimate only past this many samples.
_PRIOR_SAMPLES = 100


class Tally(NamedTuple):
    """One sample's contribution. Tallies add up, so no output is kept."""

    weight: float  # how much there was to lose
    error: float  # how much of that was lost, by an estimate that is smooth in the outputs
    regret: float = 0.0  # the same, counted from the decisions that did change
    agreed: float = 0.0
    decisions: float = 0.0
    labelled: float = 0.0
    float_score: float = 0.0  # on the labels: hits, or the log-likelihood of tokens
    score: float = 0.0
    divergence: float = 0.0


@dataclass(frozen=True)
class Part:
    """Some of an output's values, as a matrix with a column for each channel."""

    place: int
    axis: int = -1
    picks: Array | None = None  # flat positions, for a part that the graph joined to others
    columns: Array | None = None
    name: str | None = None

    def of(self, outputs: Outputs) -> Array:
        values = outputs[self.place]
        if self.picks is not None:
            values = values.reshape(-1)[self.picks]
        elif values.ndim and values.size:
            values = np.moveaxis(values, self.axis, -1).reshape(-1, values.shape[self.axis])
        else:
            values = values.reshape(-1, values.shape[self.axis] or 1 if values.ndim else 1)
        return values if self.columns is None else values[:, self.columns]

    def only(self, columns: Array) -> Part:
        span = f"columns {columns[0]} to {columns[-1]}"
        if len(columns) == 1:
            span = f"column {columns[0]}"
        elif columns[-1] - columns[0] >= len(columns):
            span = f"{len(columns)} of {span}"
        return replace(self, columns=columns, name=f"{self.name}, {span}" if self.name else span)

    def add_to(self, whole: Array, values: Array) -> None:
        """The reverse of `of`."""
        places = self.of([np.arange(whole.size).reshape(whole.shape)] * (self.place + 1))
        whole.reshape(-1)[places] += values


@dataclass(frozen=True)
class Figure:
    """A metric's result. Nine times in ten, the true loss lies from `low` to `high`."""

    metric: Metric
    tallies: Array  # a row per sample
    loss: float
    low: float
    high: float
    value: float
    details: dict[str, float] = field(default_factory=dict)

    @property
    def total(self) -> Tally:
        return Tally(*self.tallies.sum(axis=0).tolist())

    @property
    def errors(self) -> Array:
        return np.asarray(Tally(*self.tallies.T).error)

    @property
    def agreement(self) -> float | None:
        return self.value if self.metric.decides else None

    def times(self, factor: float) -> Figure:
        """With errors that are so much larger."""
        if factor == 1:
            return self
        tallies = self.tallies * np.array(
            Tally(*np.ones(len(Tally._fields)))._replace(error=factor, regret=factor)
        )
        larger = self.metric.result(tallies)
        return replace(self, loss=max(larger.loss, self.loss), high=max(larger.high, self.high))


@dataclass(frozen=True, kw_only=True, eq=False)
class Metric:
    """One reading of an output. It holds no sums, so any thread may compare any sample."""

    kind: Kind
    part: Part = Part(0)
    assumed: str = ""
    labelled: bool = False  # the data's labels are this output's

    measure = "agreement"
    decides = True
    counts_regret = False
    least_weight = 0.0  # per sample; it keeps a ratio sane where the samples hold little to lose

    @property
    def places(self) -> tuple[int, ...]:
        """The outputs that it judges."""
        return (self.part.place,)

    def truth(self, inputs: Outputs, label: Array | None) -> Array | None:
        """What `compare` is to be given as a sample's label."""
        return label if self.labelled else None

    def compare(self, expected: Outputs, found: Outputs, label: Array | None = None) -> Tally:
        raise NotImplementedError

    def directions(
        self, outputs: Outputs, random: np.random.Generator
    ) -> Iterator[tuple[Part, Array]]:
        """Random vectors whose product with a small error, squared, is on average its loss."""
        return iter(())

    def closeness(self, expected: Outputs, found: Outputs) -> dict[int, tuple[float, float]]:
        """The signal and the noise of those outputs that cannot be compared value by value."""
        return {}

    def confidence(self, outputs: Outputs) -> Array | None:
        """How likely each row is to be acted on, for an output that picks a few of many."""
        return None

    def result(self, tallies: Array) -> Figure:
        count, each = len(tallies), Tally(*tallies.T)
        counted = count / (count + _PRIOR_SAMPLES) * self.counts_regret
        lost = np.asarray((1 - counted) * each.error + counted * each.regret)
        weights = np.asarray(each.weight)
        weights = weights + max(self.least_weight - weights.mean(), 1e-30)
        loss = float(lost.sum() / weights.sum())
        doubt = standard_error(lost - loss * weights) / weights.mean()
        # A loss is positive and skewed, so its interval is even in the logarithm.
        factor = float(np.exp(min(_Z_90 * doubt / loss, 5))) if loss else 1.0
        total = Tally(*tallies.sum(axis=0).tolist())
        loss, low, high = (
            self.cost(min(share, 1)) for share in (loss, loss / factor, loss * factor)
        )
        return Figure(self, tallies, loss, low, high, self.value(total), self.details(total))

    def cost(self, share: float) -> float:
        """The loss, given the share of the weight that the errors make up."""
        return float(share)

    def value(self, total: Tally) -> float:
        return total.agreed / total.decisions if total.decisions else 1.0

    def details(self, total: Tally) -> dict[str, float]:
        if not total.labelled:
            return {}
        hits = {"float_accuracy": total.float_score, "accuracy": total.score}
        return {name: count / total.labelled for name, count in hits.items()}

    def _pair(self, expected: Outputs, found: Outputs) -> tuple[Array, Array]:
        """Results of another size than the source's count as all zero."""
        ours = self.part.of(expected)
        fits = found[self.part.place].shape == expected[self.part.place].shape
        return ours, self.part.of(found) if fits else np.zeros_like(ours)


def standard_error(values: Array) -> float:
    """Of the mean, widened as Student's t is where there are few values."""
    runs = min(len(values), _BATCHES)
    if runs < 2:
        return float("inf")
    means = np.array([run.mean() for run in np.array_split(values, runs)])
    return float(means.std(ddof=1) / runs**0.5 * (1 + 1.2 / (runs - 1)))


def as_real(values: Array) -> Array:
    """A complex number is judged as its two parts, side by side."""
    if values.dtype.kind != "c":
        return values
    return np.ascontiguousarray(values).view(values.real.dtype)


def energy(values: Array) -> float:
    flat = values.astype(np.float64).reshape(-1)
    return float(flat @ flat)


def noise_like(values: Array, random: np.random.Generator) -> Array:
    return random.standard_normal(values.shape, np.float32)


def sigmoid(values: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * values))


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))
