"""Sees to it that a file is both fitted and judged on samples that make its scores fire.

A wake word's data is nearly all other speech, or holds none of the word at all. A fit to that can
ruin the word, and a check on it shows nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from quant.analysis.ascent import ascended
from quant.analysis.budget import run_cost
from quant.data.workload import Extended, Subset, Workload
from quant.evaluate.metrics.base import Metric, Outputs
from quant.evaluate.metrics.scores import Scores
from quant.evaluate.reading.task import Task
from quant.ir.graph import Entry, Model

_RARE = 0.25  # of the samples
_HELD_EVERY = 3
_MADE = 32
_MADE_LOGITS = 0.0, 6.0  # from the threshold to where a real positive is sure
_ASCENT_WORK = 2e8  # multiplications in a run; the ascent takes a few hundred runs


def with_positives(
    workload: Workload,
    model: Model,
    entry: Entry,
    task: Task,
    seen: Subset,
    results: Sequence[Outputs],
) -> Workload:
    """`results` are the source's outputs on the samples `seen`."""
    likeliest = {metric.part.place: metric for metric in reversed(task.metrics)}
    scores = [metric for metric in likeliest.values() if metric.least_weight]
    fit = workload.fit.get(entry.key)
    if not scores or fit is None or entry.key in workload.ordered:
        return workload
    fired = np.array([[m.compare(y, y).decisions > 0 for m in scores] for y in results]).any(axis=1)
    if not fired.any():
        return _with_made(workload, model, entry, scores[0], fit)
    if fired.mean() > _RARE or len(fit) == len(fit.samples):
        return workload
    positives, held = (
        np.array(seen.indices)[fired].tolist(),
        set(workload.held_out[entry.key].indices),
    )
    wanted = len(positives) // _HELD_EVERY - len(held.intersection(positives))
    held.update([index for index in positives if index not in held][: max(wanted, 0)])
    return workload.resplit(entry.key, fit.samples, sorted(set(fit.indices) - held), sorted(held))


def _with_made(
    workload: Workload, model: Model, entry: Entry, metric: Metric, fit: Subset
) -> Workload:
    if not isinstance(metric, Scores) or metric.link == "softmax" or metric.part.name:
        return workload
    if run_cost(entry.subgraph) > _ASCENT_WORK:
        return workload
    targets = np.linspace(*_MADE_LOGITS, min(_MADE, len(fit))).tolist()
    is_logit = metric.link == "sigmoid"
    made = ascended(model, entry.index, metric.part.place, is_logit, fit.spread(_MADE), targets)
    if len(made) < 2:
        return workload
    samples = Extended.of(fit.samples, made)
    added, held = range(samples.given, len(samples)), workload.held_out[entry.key].indices
    return workload.resplit(entry.key, samples, [*fit.indices, *added[1::2]], [*held, *added[::2]])
