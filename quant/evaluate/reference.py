"""Runs a quantized file beside its float source, and tallies the differences."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from quant.analysis.sensitivity import Directions
from quant.api.errors import InputError
from quant.backends.litert.custom_ops import does_not_run
from quant.backends.litert.runtime import (
    RunError,
    Runner,
    default_kernels,
    running,
    to_real,
    to_stored,
)
from quant.data.samples import Samples
from quant.data.workload import Calls, Subset
from quant.evaluate.measure import Measurement, output_errors
from quant.evaluate.metrics.base import Outputs, as_real, energy
from quant.evaluate.reading.task import Task
from quant.ir.graph import Entry, Model, Original
from quant.ir.grid import Array
from quant.methods.region import can_stream, is_heavy, run_by_regions

_TIMED_RUNS = 2  # the first pays for page faults
_MAX_KEPT_BYTES = 96 << 20
_KEPT_OVERHEAD = 500
_MAX_SHARED_BYTES = 128 << 20  # each interpreter of a file takes twice its size
_WILD = 1e15  # stands in for a result that is no number; its square fits float32

Pair = tuple[list[Array], list[Array]]  # a sample's inputs and the source's outputs
SampleKey = tuple[int, Samples, int]


@dataclass
class Runs:
    """What is known of one file, so that no sample is run on it twice."""

    rows: dict[SampleKey, Array] = field(default_factory=dict)
    seconds: dict[str | None, float] = field(default_factory=dict)
    off_xnnpack: dict[str, int] = field(default_factory=dict)


class Reference(ExitStack):
    """The float source, loaded once to judge any number of files by its `tasks`.

    A source's `original` gives the expected outputs in its place, and `model` is only timed.
    """

    def __init__(self, model: Model, threads: int, original: Original | None = None) -> None:
        super().__init__()
        self.original = original
        self.model = model
        self.threads = threads
        self.tasks: dict[str | None, Task] = {}
        self.runners: dict[int, Runner] = {}
        self.kept: dict[SampleKey, list[Array]] = {}
        self.kept_bytes = 0
        self.fastest: dict[str | None, float] = {}

    def measure(
        self,
        path: Path,
        quantized: Model,
        calls: Calls,
        runs: Runs | None = None,
        on: type[Runner] = Runner,
    ) -> Measurement:
        """`quantized` describes the file at `path`, and has the same entries as the source."""
        runs, outputs = runs or Runs(), []
        for ours, theirs, runner in self.counterparts(path, quantized, on):
            if (samples := calls.get(ours.key)) is None:
                continue
            task = self.tasks[ours.key]
            keys = [(ours.index, samples.samples, index) for index in samples.indices]
            in_order = runner.streaming or task.states
            new = [key for key in keys if in_order or key not in runs.rows]
            fresh = Subset(samples.samples, [index for _, _, index in new])
            runs.rows.update(zip(new, self._rows(ours, theirs, runner, fresh), strict=True))
            if new and ours.key not in runs.seconds:
                runs.seconds |= runner.seconds(ours.key)
                if runner.kernels == "xnnpack" and not theirs.index:
                    runs.off_xnnpack = runner.idle[0].ops_off_xnnpack()
            tensors = [theirs.subgraph.outputs[place] for place in _pairing(ours, theirs)[1]]
            table = np.array([runs.rows[key] for key in keys])
            outputs += output_errors(ours, tensors, task, table, samples)
        seconds = {key: (self.fastest.get(key, 0.0), time) for key, time in runs.seconds.items()}
        return Measurement(outputs, seconds, runs.off_xnnpack)

    def counterparts(
        self, path: Path, quantized: Model, on: type[Runner] = Runner
    ) -> Iterator[tuple[Entry, Entry, Runner]]:
        """Each entry of the source and of the file, and what runs the file's."""
        for ours, theirs in zip(self.model.entries(), quantized.entries(), strict=True):
            yield ours, theirs, on(path, quantized, theirs.index, default_kernels(quantized))

    def directions_for(self, other: Model) -> dict[str | None, Directions]:
        """The tasks' directions for a model whose outputs may be in another order."""

        def reordered(task: Task, read: list[int]) -> Directions:
            def directions(outputs: Outputs, random: np.random.Generator) -> dict[int, Array]:
                found = task.directions([outputs[place] for place in read], random)
                return {read[place]: values for place, values in found.items()}

            return directions

        pairs = zip(self.model.entries(), other.entries(), strict=True)
        return {a.key: reordered(self.tasks[a.key], _pairing(a, b)[1]) for a, b in pairs}

    def expected(self, entry: Entry, samples: Subset, states: Mapping[int, int]) -> Iterator[Pair]:
        """Each sample with its float outputs. With `states`, those of one go into the next."""
        if not (states or self.original) and is_heavy(self.model) and can_stream(entry.subgraph):
            yield from self._by_regions(entry, samples)
            return
        if entry.index not in self.runners:
            self.runners[entry.index] = self.enter_context(running(self.model, entry.index))
        runner = self.runners[entry.index]
        carried: dict[int, Array] = {}

        def run(position: int) -> Pair:
            key = entry.index, samples.samples, samples.indices[position]
            inputs = [carried.get(place, x) for place, x in enumerate(samples[position])]
            if states or (outputs := self.kept.get(key)) is None:
                outputs = self.original(inputs) if self.original else run_source(runner, inputs)
                carried.update({target: outputs[place] for place, target in states.items()})
                if not (runner.streaming or states):
                    self._keep(key, outputs)
            return inputs, outputs

        yield from runner.map(run, range(len(samples)), 1 if states else self.threads)
        if self.original and len(samples) and entry.key not in self.fastest:
            for _ in range(_TIMED_RUNS):
                run_source(runner, samples[0])
        if runner.fastest:
            self.fastest[entry.key] = min(self.fastest.get(entry.key, np.inf), runner.fastest)
        runner.idle.clear()  # the packed weights are worth more as free memory

    def _keep(self, key: SampleKey, outputs: list[Array]) -> None:
        if self.kept_bytes < _MAX_KEPT_BYTES:
            self.kept_bytes += sum(values.nbytes for values in outputs) + _KEPT_OVERHEAD
            self.kept[key] = outputs

    def _by_regions(self, entry: Entry, samples: Subset) -> Iterator[Pair]:
        """XNNPACK's copy of the weights is then only ever of one block."""

        def timed(seconds: float) -> None:
            self.fastest[entry.key] = min(self.fastest.get(entry.key, np.inf), seconds)

        keys = [(entry.index, samples.samples, index) for index in samples.indices]
        new = Subset(samples.samples, [key[2] for key in keys if key not in self.kept])
        results = run_by_regions(self.model, entry.index, new, self.threads, timed)
        try:
            for key in keys:
                if (outputs := self.kept.get(key)) is None:
                    outputs = next(results)
                    self._keep(key, outputs)
                yield samples.samples[key[2]], outputs
            deque(results, 0)
        except RunError as error:
            raise source_does_not_run(error) from None

    def side_by_side(
        self, path: Path, quantized: Model, key: str | None, samples: Subset
    ) -> list[tuple[list[Array], list[Array], list[Array]]]:
        """Each sample's inputs, and the real values of the source's and the file's outputs."""
        ours, theirs, runner = next(
            c for c in self.counterparts(path, quantized) if c[0].key == key
        )
        caller = _Caller(runner, ours, theirs, {})
        return [(x, *_both(y, caller(x))) for x, y in list(self.expected(ours, samples, {}))]

    def _rows(self, ours: Entry, theirs: Entry, runner: Runner, samples: Subset) -> list[Array]:
        """For each sample: every output's signal and noise, and then every metric's tally."""
        if not len(samples):
            return []
        task, labels = self.tasks[ours.key], samples.labels
        caller = _Caller(runner, ours, theirs, task.states)

        def run(numbered: tuple[int, Pair]) -> Array:
            position, (inputs, expected) = numbered
            label = None if labels is None else labels[position]
            return _row(task, inputs, *_both(expected, caller(inputs)), label)

        # If its outputs can be kept, the float model runs first and makes room for the other.
        pairs = self.expected(ours, samples, task.states)
        each = sum(4 * tensor.size for tensor in ours.subgraph.outputs) + _KEPT_OVERHEAD
        in_order = runner.streaming or bool(task.states)
        if self.kept_bytes + each * len(samples) < _MAX_KEPT_BYTES and not in_order:
            deque(self.expected(ours, samples, {}), 0)
        elif runner.kernels != "xnnpack":
            pairs = iter(list(pairs))
        alone = in_order or runner.path.stat().st_size > _MAX_SHARED_BYTES
        return list(runner.map(run, enumerate(pairs), 1 if alone else self.threads))


class _Caller:
    """Calls a file as the source is called: with real values, in the source's order."""

    def __init__(self, runner: Runner, ours: Entry, theirs: Entry, states: Mapping[int, int]):
        self.runner = runner
        self.states = states
        feed, self.read = _pairing(ours, theirs)
        self.inputs = dict(zip(feed, theirs.subgraph.inputs, strict=True))
        self.outputs = theirs.subgraph.outputs
        self.carried: dict[int, Array] = {}

    def __call__(self, inputs: list[Array]) -> list[Array]:
        stored = {place: to_stored(inputs[place], t) for place, t in self.inputs.items()}
        results = self.runner.run(list((stored | self.carried).values()))
        found = [to_real(results[place], self.outputs[place]) for place in self.read]
        for place, target in self.states.items():
            # People copy a state's bytes, and do not convert them.
            codes, tensor = results[self.read[place]], self.inputs[target]
            same = codes.dtype == tensor.dtype
            self.carried[target] = codes if same else to_stored(found[place], tensor)
        return found


def _both(expected: list[Array], found: list[Array]) -> tuple[list[Array], list[Array]]:
    pairs = list(map(comparable, expected, found))
    return [ours for ours, _ in pairs], [theirs for _, theirs in pairs]


def _row(
    task: Task, inputs: list[Array], expected: list[Array], found: list[Array], label: Array | None
) -> Array:
    closeness = dict(enumerate(map(_signal_and_noise, expected, found)))
    tallies: list[float] = []
    for metric in task.metrics:
        tallies += metric.compare(expected, found, metric.truth(inputs, label))
        closeness |= metric.closeness(expected, found)
    sums = [*(figure for pair in closeness.values() for figure in pair), *tallies]
    return np.nan_to_num(np.array(sums, np.float64), nan=_WILD, posinf=_WILD)


def comparable(expected: Array, found: Array) -> tuple[Array, Array]:
    """In one shape where the sizes agree, and finite. Where the source is not, nothing counts."""
    expected, found = as_real(expected), as_real(found)
    if found.size == expected.size:
        found = found.reshape(expected.shape)
    if expected.dtype.kind != "f":
        return expected, found
    if not np.isfinite(expected.sum()):
        finite = np.isfinite(expected)
        filler = np.where(expected < 0, expected.min(where=finite, initial=0), 0)
        expected = np.where(finite, expected, filler)
        found = np.where(finite, found, filler) if found.shape == finite.shape else found
    if not np.isfinite(found.sum()):
        found = np.nan_to_num(found, nan=_WILD, posinf=_WILD, neginf=-_WILD)
    return expected, found


def _signal_and_noise(expected: Array, found: Array) -> tuple[float, float]:
    if expected.dtype.kind not in "fiub":
        return 1.0, float(not np.array_equal(expected, found))
    signal = energy(expected)
    if found.size != expected.size or not expected.size:
        return signal, signal if expected.size else float(found.size)
    return signal, energy(np.subtract(found, expected, dtype=np.float64))


def run_source(runner: Runner, inputs: list[Array]) -> list[Array]:
    try:
        return runner.run(inputs)
    except RunError as error:
        raise source_does_not_run(error) from None


def source_does_not_run(error: RunError) -> InputError:
    return does_not_run(error, "float")


def _pairing(ours: Entry, theirs: Entry) -> tuple[list[int], list[int]]:
    """Which of our inputs feeds each of theirs, and which of their outputs matches each of ours."""

    def order(wanted: list[str], offered: list[str]) -> list[int]:
        by_name = sorted(wanted) == sorted(offered) and len(set(wanted)) == len(wanted)
        return [offered.index(name) for name in wanted] if by_name else list(range(len(wanted)))

    feed = order(theirs.input_names, ours.input_names)
    return feed, order(ours.output_names, theirs.output_names)
