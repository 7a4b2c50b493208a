"""Runs the source on some of the samples, to learn what its outputs are for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quant.analysis.budget import run_cost
from quant.api.errors import InputError
from quant.api.recipe import Effort, Kind, Recipe
from quant.data.dataset import listing
from quant.data.samples import Samples
from quant.data.workload import Calls, Subset, Workload
from quant.evaluate.positives import with_positives
from quant.evaluate.reading.reader import noise_task, read_task
from quant.evaluate.reading.state import fed_back
from quant.evaluate.reference import Reference, comparable
from quant.ir.graph import Entry, Model
from quant.ir.grid import Array
from quant.ops.roles import is_streaming

_SURVEYED_VALUES = 6 << 20
_STATE_SAMPLES = 32
_MAX_STATE_BYTES = 256 << 20
# In multiplications. A file near the line then gets the samples of the next effort.
_JUDGING_WORK = {"fast": 4e9, "balanced": 2e10, "max": 2e11}
_MOST_SAMPLES = {"fast": 64, "balanced": 256, "max": 1024}
_LEAST_SAMPLES = 32
_STEPS_PER_SAMPLE = 8  # a stream's steps are much alike


def survey(reference: Reference, model: Model, workload: Workload, recipe: Recipe) -> Workload:
    """Give the reference its tasks. `model` is the source in its simplest form."""
    _check_names(model, recipe.judge)
    pairs = list(zip(reference.model.entries(), model.entries(), strict=True))
    states = {}
    for source, entry in pairs:
        if entry.key not in workload.synthetic and len(entry.input_names) > 1:
            states[entry.key] = _states(reference, source, entry, workload, recipe.judge)
        if states.get(entry.key) and entry.key in workload.fit:
            steps = workload.fit[entry.key].samples
            workload = workload.in_order(
                entry.key, _with_state(reference, source, steps, states[entry.key])
            )
    workload = replace(workload, judged=judged_samples(model, workload, recipe.effort))
    for source, entry in pairs:
        samples, loop = workload.judged[entry.key], states.get(entry.key, {})
        count = max(_SURVEYED_VALUES // (sum(t.size for t in entry.subgraph.outputs) + 1), 2)
        in_order = bool(loop) or is_streaming(model)
        samples = samples.last(count) if in_order else samples.spread(min(count, 512))
        results = [
            [comparable(values, values)[0] for values in outputs]
            for _, outputs in reference.expected(source, samples, loop)
        ]
        if entry.key in workload.synthetic:
            reference.tasks[entry.key] = noise_task(entry, results, recipe.judge)
        else:
            task = read_task(entry, results, samples.labels, loop, recipe.judge)
            reference.tasks[entry.key] = task
            workload = with_positives(workload, model, entry, task, samples, results)
    return replace(workload, judged=judged_samples(model, workload, recipe.effort))


def judged_samples(model: Model, workload: Workload, effort: Effort) -> Calls:
    """The held-out samples, and as many of the others as the effort pays for."""
    cost = max(run_cost(subgraph) for subgraph in model.subgraphs)
    most = _MOST_SAMPLES[effort] * (_STEPS_PER_SAMPLE if workload.ordered else 1)
    return workload.with_fit_samples(
        int(np.clip(_JUDGING_WORK[effort] / cost, _LEAST_SAMPLES, most))
    )


def _check_names(model: Model, judge: Mapping[str, Kind]) -> None:
    names = [name for entry in model.entries() for name in entry.output_names]
    problem = None
    if unknown := sorted(set(judge) - set(names)):
        problem = f"no output is called {unknown[0]!r}. The outputs are {listing(names, 20)}."
    elif judge and all(judge.get(name) == "ignore" for name in names):
        problem = "every output is ignored, so nothing would be checked. Leave one in."
    if problem:
        raise InputError("bad_recipe", f"Recipe field judge: {problem}", "judge")


def _states(
    reference: Reference, source: Entry, entry: Entry, workload: Workload, judge: Mapping[str, Kind]
) -> dict[int, int]:
    sizes = {tensor.size for tensor in entry.subgraph.inputs}
    if sizes.isdisjoint(tensor.size for tensor in entry.subgraph.outputs):
        return {}
    samples = workload.fit.get(entry.key, workload.held_out[entry.key])
    count = np.clip(_SURVEYED_VALUES // (sum(sizes) + 1), 2, _STATE_SAMPLES)
    inputs, results = zip(*reference.expected(source, samples.spread(count), {}), strict=True)
    return fed_back(entry, inputs, results, judge)


def _with_state(
    reference: Reference, entry: Entry, samples: Samples, states: dict[int, int]
) -> Samples:
    """Data often has zeros for the state. Ranges must come from the states that are reached."""
    probes = Subset(samples).spread(8)
    first = samples[0]
    blank = [
        t
        for t in states.values()
        if all(np.array_equal(probes[i][t], first[t]) for i in range(len(probes)))
    ]
    if not blank or sum(first[t].nbytes for t in blank) * len(samples) > _MAX_STATE_BYTES:
        return samples
    run = reference.expected(entry, Subset(samples), states)
    reached = [{target: inputs[target] for target in blank} for inputs, _ in run]

    def read(index: int) -> list[Array]:
        return [reached[index].get(place, x).copy() for place, x in enumerate(samples[index])]

    return replace(samples, read=read)
