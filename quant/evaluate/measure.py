"""How far a file is from its source: by each output's task, and in decibels."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from quant.api.report import Latency, SignatureLatency
from quant.data.workload import Calls, Subset
from quant.evaluate.metrics.base import Figure, Tally, standard_error
from quant.evaluate.reading.task import Task
from quant.ir.graph import Entry, Tensor
from quant.ir.grid import Array

MAX_SQNR_DB = 200.0
# Midway between a point, which is no loss to speak of, and two, which is.
MAX_LOSS = 0.015
_WARINESS = 2.0  # the audit's landmarks and crops lose about twice the estimate


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return MAX_SQNR_DB
    return float(np.clip(10 * np.log10(max(signal, 1e-300) / noise), -MAX_SQNR_DB, MAX_SQNR_DB))


@dataclass
class OutputError:
    """One output's figures, the likeliest reading first. The arrays have an entry per sample."""

    entry: str | None
    name: str
    tensor: Tensor  # of the quantized model
    samples: Subset
    signal: Array
    noise: Array
    figures: list[Figure] = field(default_factory=list)
    on_noise: bool = False
    limit: float = MAX_LOSS

    @property
    def sqnr_db(self) -> float:
        return decibels(self.signal.sum(), self.noise.sum())

    @property
    def binding(self) -> list[Figure]:
        """Fed-back state matters only through the outputs that it changes."""
        return [figure for figure in self.figures if figure.metric.kind != "state"]

    @property
    def worst(self) -> Figure | None:
        return max(self.binding, key=lambda figure: figure.loss, default=None)

    @property
    def loss(self) -> float:
        return self.worst.loss if self.worst else 0.0

    @property
    def degraded(self) -> bool:
        return self.loss > self.limit

    @property
    def agreement(self) -> float | None:
        return min((f.agreement for f in self.figures if f.agreement is not None), default=None)

    @property
    def saw_no_positive(self) -> bool:
        """Whether it is a score that fires on none of the user's samples."""
        if not self.figures or not self.figures[0].metric.least_weight:
            return False
        return not np.any(Tally(*self.figures[0].tallies[self.samples.given].T).decisions)

    def detail(self, name: str) -> float | None:
        return next((f.details[name] for f in self.figures if name in f.details), None)

    def worst_samples(self, count: int) -> list[int]:
        """The indices in the data of the samples that changed most."""
        errors = (self.worst.errors if self.worst else self.noise) * self.samples.given
        order = np.argsort(-errors, kind="stable")[:count]
        return [int(self.samples.indices[place]) for place in order if errors[place] > 0]


@dataclass
class Measurement:
    """`seconds` has each signature's fastest single run, of the source and of the file."""

    outputs: list[OutputError] = field(default_factory=list)
    seconds: dict[str | None, tuple[float, float]] = field(default_factory=dict)
    off_xnnpack: dict[str, int] = field(default_factory=dict)

    @property
    def latency(self) -> Latency:
        each = [
            SignatureLatency(
                signature=key, float_ms=round(1e3 * before, 4), quantized_ms=round(1e3 * after, 4)
            )
            for key, (before, after) in self.seconds.items()
        ]
        first = each[0] if each else SignatureLatency(signature=None, float_ms=0, quantized_ms=0)
        return Latency(
            float_ms=first.float_ms,
            quantized_ms=first.quantized_ms,
            off_xnnpack=self.off_xnnpack,
            signatures=each,
        )

    @property
    def judged(self) -> list[OutputError]:
        return [output for output in self.outputs if output.figures] or self.outputs

    @property
    def subsets(self) -> Calls:
        return {output.entry: output.samples for output in self.outputs}

    @property
    def sample_count(self) -> int:
        return sum(map(len, self.subsets.values()))

    @property
    def figures(self) -> list[Figure]:
        return [figure for output in self.outputs for figure in output.binding]

    @property
    def loss(self) -> float:
        """The worst output's, under its worst reading."""
        return max((figure.loss for figure in self.figures), default=0.0)

    @property
    def wary_loss(self) -> float:
        """What a search aims by. The use of plain values is unknown, and may need more of them."""
        plain = (o for o in self.outputs if o.figures and o.figures[0].metric.kind == "values")
        wary = (output.loss * _WARINESS for output in plain)
        return max(self.loss, min(max(wary, default=0.0), MAX_LOSS))

    @property
    def degraded(self) -> bool:
        return any(output.degraded for output in self.outputs)

    def allowing(self, limit: float) -> Measurement:
        return replace(self, outputs=[replace(output, limit=limit) for output in self.outputs])

    def leaves_open(self, limit: float) -> bool:
        """Whether other samples might put the loss on the other side of a limit."""
        figures = self.figures
        return any(f.high > limit for f in figures) and all(f.low <= limit for f in figures)

    @property
    def sqnr_db(self) -> float:
        return float(np.mean([output.sqnr_db for output in self.judged] or [MAX_SQNR_DB]))

    @property
    def noise(self) -> float:
        """The outputs' errors, each relative to its signal, added up."""
        return sum(10 ** (-output.sqnr_db / 10) for output in self.judged)

    @property
    def assured_db(self) -> float:
        """The SQNR that nine in ten other draws of as many samples would pass."""
        random, draws = np.random.default_rng(0), []
        for output in self.judged:
            picks = random.integers(len(output.noise), size=(200, len(output.noise)))
            sums = output.signal[picks].sum(axis=1), output.noise[picks].sum(axis=1)
            draws.append(list(map(decibels, *sums)))
        return float(np.quantile(np.mean(draws, axis=0), 0.1))

    @property
    def assured_agreement(self) -> float | None:
        """The agreement less its standard error, unless the outputs are all but exact."""
        assured = []
        for output in self.outputs:
            if (share := output.agreement) is not None:
                count = len(output.noise)
                doubt = max(1 - share, min(1 / count, 10 ** (-output.sqnr_db / 20)))
                assured.append(share - (output.sqnr_db < 50) * (doubt * share / count) ** 0.5)
        return min(assured, default=None)

    @property
    def agreement(self) -> float | None:
        return min((o.agreement for o in self.outputs if o.agreement is not None), default=None)

    @property
    def accuracy_drop(self) -> float | None:
        """On the labels, of the output that loses most."""
        labelled = [figure.details for figure in self.figures if "accuracy" in figure.details]
        return max((d["float_accuracy"] - d["accuracy"] for d in labelled), default=None)


def output_errors(
    entry: Entry, tensors: list[Tensor], task: Task, table: Array, samples: Subset
) -> list[OutputError]:
    """A row of the table has each output's signal and noise, and then each metric's tally."""
    sums, tallies = np.split(table, [2 * len(tensors)], axis=1)
    tallies = tallies.reshape(len(table), len(task.metrics), len(Tally._fields))
    signals, noises = sums.T[::2], sums.T[1::2]
    errors = [
        OutputError(entry.key, name, tensor, samples, signal, noise, on_noise=task.on_noise)
        for name, tensor, signal, noise in zip(
            entry.output_names, tensors, signals, noises, strict=True
        )
    ]
    fresh = ~np.isin(samples.indices, samples.fitted)
    for number, metric in enumerate(task.metrics):
        figure = _checked_by_labels(metric.result(tallies[:, number]))
        figure = figure.times(_overfit_factor(errors[metric.part.place].noise, figure, fresh))
        for place in metric.places:
            errors[place].figures.append(figure)
    return errors


def _overfit_factor(noise: Array, figure: Figure, fresh: Array) -> float:
    """How much larger errors surely are on new samples than on these, of which some were fitted."""
    weights = np.asarray(Tally(*figure.tallies.T).weight)
    if fresh.all() or not weights[fresh].any() or not noise.any():
        return 1.0
    rate = noise[fresh].sum() / weights[fresh].sum()
    doubt = standard_error((noise - rate * weights)[fresh]) / weights[fresh].mean()
    surely = rate / (1 + doubt / rate) if rate else 0.0
    return max(float(surely * weights.sum() / noise.sum()), 1.0)


def _checked_by_labels(figure: Figure) -> Figure:
    """Labels outrank the estimate where they show a larger loss beyond doubt."""
    if "accuracy" not in figure.details:
        return figure
    each = Tally(*figure.tallies.T)
    drops = np.asarray(each.float_score - each.score)[np.asarray(each.labelled) > 0]
    surely = float(drops.mean() - 2 * standard_error(drops))
    if surely <= figure.loss:
        return figure
    return replace(figure, loss=surely, high=max(figure.high, float(drops.mean())))
