"""Runs a quantized file beside its float source, and measures the difference."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from quant.api.errors import InputError
from quant.backends.litert.runtime import (
    RunError,
    Runner,
    default_kernels,
    running,
    to_real,
    to_stored,
)
from quant.data.workload import Calls, Subset
from quant.evaluate.detections import Detector
from quant.ir.graph import Entry, Model, Op, Tensor
from quant.ir.grid import Array
from quant.ops.roles import filter_layout, has_role, scale_rule

MAX_SQNR_DB = 200.0
_MAX_KEPT_BYTES = 32 << 20
_KEPT_OVERHEAD = 500


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return MAX_SQNR_DB
    return float(np.clip(10 * np.log10(max(signal, 1e-300) / noise), -MAX_SQNR_DB, MAX_SQNR_DB))


@dataclass
class OutputError:
    """One output's figures, with an entry per sample."""

    entry: str | None
    name: str
    tensor: Tensor  # of the quantized model
    signal: Array
    noise: Array
    bounded: bool = False  # probabilities, a mask or a unit vector
    agreed: Array | None = None
    float_accuracy: float | None = None
    accuracy: float | None = None

    @property
    def sqnr_db(self) -> float:
        return decibels(self.signal.sum(), self.noise.sum())

    @property
    def agreement(self) -> float | None:
        return None if self.agreed is None else float(self.agreed.mean())


@dataclass
class Measurement:
    """`float_seconds` and `seconds` are the fastest single runs of the first signature."""

    outputs: list[OutputError] = field(default_factory=list)
    float_seconds: float = 0.0
    seconds: float = 0.0
    off_xnnpack: dict[str, int] = field(default_factory=dict)

    @property
    def sqnr_db(self) -> float:
        return float(np.mean([output.sqnr_db for output in self.outputs] or [MAX_SQNR_DB]))

    @property
    def worst_db(self) -> float:
        return min((output.sqnr_db for output in self.outputs), default=MAX_SQNR_DB)

    @property
    def noise(self) -> float:
        """The outputs' errors, each relative to its signal, added up."""
        return sum(10 ** (-output.sqnr_db / 10) for output in self.outputs)

    @property
    def assured_db(self) -> float:
        """The SQNR that nine in ten other draws of as many samples would pass."""
        random, draws = np.random.default_rng(0), []
        for output in self.outputs:
            picks = random.integers(len(output.noise), size=(200, len(output.noise)))
            sums = output.signal[picks].sum(axis=1), output.noise[picks].sum(axis=1)
            draws.append(list(map(decibels, *sums)))
        return float(np.quantile(np.mean(draws, axis=0), 0.1))

    @property
    def assured_agreement(self) -> float | None:
        """The agreement less its standard error, unless the outputs are all but exact."""
        assured = []
        for output in self.outputs:
            if output.agreed is not None:
                share, count = float(output.agreed.mean()), len(output.agreed)
                doubt = max(1 - share, min(1 / count, 10 ** (-output.sqnr_db / 20)))
                assured.append(share - (output.sqnr_db < 50) * (doubt * share / count) ** 0.5)
        return min(assured, default=None)

    @property
    def agreement(self) -> float | None:
        return min((o.agreement for o in self.outputs if o.agreement is not None), default=None)


class Reference(ExitStack):
    """The float source, loaded once to judge any number of files."""

    def __init__(self, model: Model, threads: int) -> None:
        super().__init__()
        self.model = model
        self.threads = threads
        self.runners: dict[int, Runner] = {}
        self.kept: dict[tuple[int, int, int], list[Array]] = {}
        self.kept_bytes = 0
        self.fastest = float("inf")

    def measure(self, path: Path, quantized: Model, calls: Calls) -> Measurement:
        """`quantized` describes the file at `path`, and has the same entries as the source."""
        measurement = Measurement()
        for ours, theirs in zip(self.model.entries(), quantized.entries(), strict=True):
            if ours.key not in calls:
                continue
            runner = Runner(path, quantized, theirs.index, default_kernels(quantized))
            measurement.outputs += self._errors(ours, theirs, runner, calls[ours.key])
            if not measurement.seconds:
                measurement.float_seconds, measurement.seconds = self.fastest, runner.fastest
                if runner.kernels == "xnnpack" and not theirs.index:
                    measurement.off_xnnpack = runner.idle[0].ops_off_xnnpack()
        return measurement

    def _expected(self, entry: Entry, samples: Subset) -> Iterator[tuple[list[Array], list[Array]]]:
        """Each sample with its float outputs, computed a batch at a time."""
        if entry.index not in self.runners:
            self.runners[entry.index] = self.enter_context(running(self.model, entry.index))
        runner = self.runners[entry.index]

        def run(position: int) -> tuple[list[Array], list[Array]]:
            key = entry.index, id(samples.samples), samples.indices[position]
            inputs = samples[position]
            if (outputs := self.kept.get(key)) is None:
                outputs = run_source(runner, inputs)
                self.kept_bytes += sum(values.nbytes for values in outputs) + _KEPT_OVERHEAD
                if self.kept_bytes < _MAX_KEPT_BYTES and not runner.streaming:
                    self.kept[key] = outputs
            return inputs, outputs

        yield from runner.map(run, range(len(samples)), self.threads)
        if not entry.index:
            self.fastest = min(self.fastest, runner.fastest or self.fastest)
        runner.idle.clear()  # the packed weights are worth more as free memory

    def _errors(
        self, ours: Entry, theirs: Entry, runner: Runner, samples: Subset
    ) -> list[OutputError]:
        feed, read = _pairing(ours, theirs)
        ends, detector = theirs.subgraph, Detector.ending(ours.subgraph)

        def run(pair: tuple[list[Array], list[Array]]) -> list[tuple[float, ...]]:
            inputs, expected = pair
            results = runner.run(
                [to_stored(inputs[i], t) for i, t in zip(feed, ends.inputs, strict=True)]
            )
            found = [to_real(results[place], ends.outputs[place]) for place in read]
            figures = dict(enumerate(map(_compare, expected, found)))
            return list(
                (figures | detector.compare(expected, found) if detector else figures).values()
            )

        # If its outputs can be kept, the float model runs first and makes room for the other.
        pairs = self._expected(ours, samples)
        each = sum(4 * tensor.size for tensor in ours.subgraph.outputs) + _KEPT_OVERHEAD
        if self.kept_bytes + each * len(samples) < _MAX_KEPT_BYTES and not runner.streaming:
            deque(self._expected(ours, samples), 0)
        elif runner.kernels != "xnnpack":
            pairs = iter(list(pairs))
        rows = runner.map(run, pairs, self.threads)
        table = np.array(list(rows)).reshape(len(samples), len(read), 5)
        errors = []
        for position, tensor in enumerate(ours.subgraph.outputs):
            signal, noise, agreed, float_class, found_class = table[:, position].T
            if np.isnan(signal).all():
                raise _no_numbers(ours.output_names[position])
            signal = np.nan_to_num(signal)
            error = OutputError(
                ours.key, ours.output_names[position], ends.outputs[read[position]], signal, noise
            )
            last = _last_op(ours, tensor)
            error.bounded = last is not None and scale_rule(last) == "fixed"
            if detector and position == detector.classes:
                error.agreed = agreed
            elif _names_classes(ours, tensor):
                error.agreed = agreed
                labels = _class_labels(samples.labels, tensor)
                if labels is not None:
                    error.float_accuracy = float((float_class == labels)[labels >= 0].mean())
                    error.accuracy = float((found_class == labels)[labels >= 0].mean())
            errors.append(error)
        return errors


def run_source(runner: Runner, inputs: list[Array]) -> list[Array]:
    try:
        return runner.run(inputs)
    except RunError as error:
        raise source_does_not_run(error) from None


def source_does_not_run(error: RunError) -> InputError:
    return InputError(
        "model_does_not_run",
        f"LiteRT cannot run the float model on these samples: {error} "
        "Check that the data suits the model, and that it has only ops that LiteRT knows.",
    )


def _no_numbers(output: str) -> InputError:
    return InputError(
        "model_does_not_run",
        f"The float model's output {output} is infinite or not a number on every sample, so no "
        "file can be checked against it. Give data that suits the model, scaled as in training.",
    )


def _pairing(ours: Entry, theirs: Entry) -> tuple[list[int], list[int]]:
    """Which of our inputs feeds each of theirs, and which of their outputs matches each of ours."""

    def order(wanted: list[str], offered: list[str]) -> list[int]:
        by_name = sorted(wanted) == sorted(offered) and len(set(wanted)) == len(wanted)
        return [offered.index(name) for name in wanted] if by_name else list(range(len(wanted)))

    return order(theirs.input_names, ours.input_names), order(
        ours.output_names, theirs.output_names
    )


def _compare(expected: Array, found: Array) -> tuple[float, ...]:
    """Signal, noise, the share of rows with the same top class, and each side's first top class."""
    if expected.dtype.kind not in "fiub":
        return 1.0, float(not np.array_equal(expected, found)), 0, 0, 0
    finite = np.isfinite(expected)
    if expected.size and not finite.any():
        return np.nan, 0, 1, -1, -1
    wanted = np.where(finite, expected, 0).astype(np.float64)
    signal = float(np.vdot(wanted, wanted))
    if found.size != expected.size or not expected.size:
        return signal, signal if expected.size else float(found.size), 0, -1, -1
    found = found.reshape(expected.shape)
    error = np.nan_to_num(np.where(finite, found, 0) - wanted, nan=1e30, posinf=1e30, neginf=1e30)
    tops = [np.atleast_1d(values).argmax(axis=-1).ravel() for values in (expected, found)]
    return signal, float(np.vdot(error, error)), (tops[0] == tops[1]).mean(), tops[0][0], tops[1][0]


def _last_op(entry: Entry, output: Tensor) -> Op | None:
    """The op that computes an output's values."""
    producers = entry.subgraph.producers()
    op = producers.get(output)
    while op and (op.trained_grid or has_role(op, "reshape")):
        op = producers.get(op.input(0))
    return op


def _names_classes(entry: Entry, output: Tensor) -> bool:
    """Whether the largest value along the last axis is the output's answer."""
    if not output.is_float or not output.shape or output.shape[-1] < 2:
        return False
    if (op := _last_op(entry, output)) is None:
        return False
    if has_role(op, "softmax"):
        return True
    one_row = output.size == output.shape[-1]
    reconstructs = any(tensor.size == output.size for tensor in entry.subgraph.inputs)
    scores = filter_layout(op) in ("dense", "convolution")
    return one_row and scores and not reconstructs


def _class_labels(labels: Array | None, output: Tensor) -> Array | None:
    """Labels as class numbers, if they are this output's. A negative one marks no label."""
    classes = output.shape[-1]
    if labels is None or output.size != classes or labels.dtype.kind not in "fiub":
        return None
    rows = labels.reshape(len(labels), -1)
    if rows.shape[1] not in (1, classes):
        return None
    numbers = rows[:, 0] if rows.shape[1] == 1 else rows.argmax(axis=1)
    valid = (numbers == np.rint(numbers)).all() and 0 <= numbers.max() < classes
    return numbers if valid else None
