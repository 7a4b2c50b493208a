"""Signs that the data is not what the model expects, from a bounded number of samples."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from msgspec.structs import replace

from quant.api.recipe import Preprocess
from quant.api.report import Finding, Severity
from quant.data.images import ImageLayout
from quant.data.inputs import Input, inputs_of
from quant.data.metadata import stated_preprocess
from quant.data.roles import IN_EVALUATION_DATA
from quant.data.samples import Samples
from quant.ir.graph import Entry, Model
from quant.ir.grid import Array

FEW_SAMPLES = 32
MIN_LOOKED_AT, MAX_LOOKED_AT, LOOKED_AT_BYTES = 12, 96, 6 << 20
DUPLICATE_SHARE = 0.2
SCALE_RATIO = 10  # samples of one source differ by less, and 0..255 from -1..1 by far more


@dataclass
class _Glance:
    """Some samples of one input."""

    wanted: Input
    samples: list[Array]
    checksums: list[int]
    low: float
    high: float

    @property
    def span(self) -> str:
        return f"{self.low:.4g}..{self.high:.4g}"

    @property
    def reach(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_binary(self) -> bool:
        return self.high == 1 and all(((x == 0) | (x == 1)).all() for x in self.samples)


def data_findings(
    model: Model, data: dict[int, Samples], eval_data: dict[int, Samples] | None
) -> list[Finding]:
    findings: list[Finding] = []
    for entry in model.entries():
        samples, evaluation = data.get(entry.index), (eval_data or {}).get(entry.index)
        found = [*samples.notes] if samples else []
        notes = [note for note in evaluation.notes if note not in found] if evaluation else []
        found += [replace(note, message=IN_EVALUATION_DATA + note.message) for note in notes]
        if samples:
            found += _entry_findings(model, entry, samples, evaluation)
        findings += found
    return list({(f.code, f.tensor, f.message): f for f in findings}.values())


def _entry_findings(
    model: Model, entry: Entry, samples: Samples, evaluation: Samples | None
) -> Iterator[Finding]:
    inputs = inputs_of(model, entry)
    glances = _glance(samples, inputs)
    others = _glance(evaluation, inputs) if evaluation else []
    subject = "The data" if len(model.entries()) == 1 else f"The data for {entry.key!r}"
    if len(samples) < FEW_SAMPLES:
        yield _finding(
            "few_samples",
            f"{subject} has only {len(samples)} samples, so real inputs may leave its ranges.",
            "Give 100 to 500 samples that cover what the model will see.",
        )
    yield from _duplicates(subject, glances)
    swapped = list(_swapped(glances, others))
    yield from swapped
    for place, glance in enumerate(glances):
        yield from _constant(glance)
        yield from _beyond_table(glance)
        yield from _channel_order(glance)
        if glance.wanted.is_float and not swapped:
            yield from _against_metadata(glance, stated_preprocess(model, entry, place))
            if others:
                yield from _against_evaluation(glance, others[place])


def _finding(
    code: str,
    message: str,
    remedy: str,
    about: _Glance | None = None,
    severity: Severity = "warning",
) -> Finding:
    tensor = about.wanted.name if about else None
    return Finding(code=code, severity=severity, tensor=tensor, message=message, remedy=remedy)


def _glance(samples: Samples, inputs: list[Input]) -> list[_Glance]:
    size = sum(values.nbytes for values in samples[0])
    wanted = min(max(LOOKED_AT_BYTES // max(size, 1), MIN_LOOKED_AT), MAX_LOOKED_AT)
    # Pairs of neighbours show repeated samples, and uneven steps a repeated dataset.
    starts = (np.arange(wanted // 2) * 0.6180339887 % 1 * (len(samples) - 1)).astype(int).tolist()
    few = len(samples) <= wanted
    indices = range(len(samples)) if few else sorted({*starts, *(i + 1 for i in starts)})
    glances = []
    for one, *arrays in zip(inputs, *(samples[index] for index in indices), strict=True):
        arrays = [values.real if values.dtype.kind == "c" else values for values in arrays]
        checksums = [zlib.crc32(values.tobytes()) for values in arrays]
        low, high = min(float(x.min()) for x in arrays), max(float(x.max()) for x in arrays)
        glances.append(_Glance(one, arrays, checksums, low, high))
    return glances


def _duplicates(subject: str, glances: list[_Glance]) -> Iterator[Finding]:
    checksums = list(zip(*(glance.checksums for glance in glances), strict=True))
    distinct = len(set(checksums))
    if distinct <= (1 - DUPLICATE_SHARE) * len(checksums):
        yield _finding(
            "duplicate_samples",
            f"{subject} repeats itself: {len(checksums)} samples that were compared hold only "
            f"{distinct} different ones. Copies add nothing, and flatter the check.",
            "Give different samples. A generator must not reuse one array for all of them.",
        )


def _constant(glance: _Glance) -> Iterator[Finding]:
    if glance.low == glance.high:
        yield _finding(
            "constant_input",
            f"Input {glance.wanted.name!r} is {glance.low:.4g} throughout the "
            f"{len(glance.samples)} samples that were looked at.",
            "If it varies in use, give data in which it varies.",
            glance,
            "warning" if glance.wanted.is_float and not glance.wanted.is_mask else "info",
        )


def _beyond_table(glance: _Glance) -> Iterator[Finding]:
    """Ids that go straight to a lookup are refused as they are read. These take a longer way."""
    rows = glance.wanted.usage.table
    if rows and not glance.wanted.is_float and (glance.high >= rows or glance.low < -rows):
        yield _finding(
            "ids_beyond_table",
            f"Input {glance.wanted.name!r} has ids in {glance.span}, and leads to a table of "
            f"{rows} rows.",
            "Use the tokenizer or vocabulary that the model was trained with.",
            glance,
        )


def _channel_order(glance: _Glance) -> Iterator[Finding]:
    """Neighbouring pixels are alike, so the true layout is the smoother one."""
    layout = ImageLayout.of(glance.samples[0].shape)
    if not layout or layout.channels == 1 or min(layout.height, layout.width) < 8:
        return
    sides, last, first = (layout.height, layout.width), 0.0, 0.0
    for sample in glance.samples[:: -(-len(glance.samples) // 4)]:
        if sample.shape == glance.samples[0].shape:
            values = sample.ravel()[: layout.channels * sides[0] * sides[1]].astype(np.float32)
            last += _roughness(values.reshape(*sides, -1))
            first += _roughness(np.moveaxis(values.reshape(-1, *sides), 0, -1))
    taken, other = (first, last) if layout.channels_first else (last, first)
    if other < 0.8 * taken:
        wanted, found = ("first", "last") if layout.channels_first else ("last", "first")
        yield _finding(
            f"channels_{found}",
            f"Input {glance.wanted} takes channels {wanted}, but its samples look like images "
            f"with channels {found} that were reshaped.",
            "Move the channel axis with np.transpose, not with reshape.",
            glance,
        )


def _roughness(image: Array) -> float:
    middle = image[max(len(image) // 2 - 16, 0) :][:32].astype(np.float64)
    return sum(float(np.abs(np.diff(middle, axis=axis)).mean()) for axis in (0, 1))


def _far_apart(one: float, other: float) -> bool:
    return min(one, other) > 0 and max(one, other) > SCALE_RATIO * min(one, other)


def _against_metadata(glance: _Glance, stated: Preprocess | None) -> Iterator[Finding]:
    if not stated or not ImageLayout.of(glance.wanted.shape):
        return
    mean, std = np.mean(stated.mean), np.mean(np.abs(stated.std))
    low, high = float(-mean / std), float((255 - mean) / std)
    if _far_apart(glance.reach, max(-low, high)):
        yield _scale_finding(glance, f"the model's metadata says {low:.4g}..{high:.4g}")


def _against_evaluation(glance: _Glance, other: _Glance) -> Iterator[Finding]:
    if _far_apart(glance.reach, other.reach):
        yield _scale_finding(glance, f"the evaluation data has {other.span}")


def _scale_finding(glance: _Glance, contrast: str) -> Finding:
    return _finding(
        "data_scale",
        f"Input {glance.wanted.name!r} has values in {glance.span}, but {contrast}.",
        "Scale all data as in training. The recipe's preprocess applies to both datasets.",
        glance,
    )


def _swapped(glances: list[_Glance], others: list[_Glance]) -> Iterator[Finding]:
    def finding(one: _Glance, other: _Glance, sign: str) -> Finding:
        return _finding(
            "swapped_inputs",
            f"Inputs {one.wanted.name!r} ({one.span}) and {other.wanted.name!r} ({other.span}) "
            f"look swapped: {sign}.",
            "Key the arrays by input name. A converted model may list its inputs in a new order.",
            one,
        )

    binary = [glance for glance in glances if not glance.wanted.is_mask and glance.is_binary]
    for mask in (glance for glance in glances if glance.wanted.is_mask and glance.high > 1):
        for other in binary:
            if other.wanted.shape == mask.wanted.shape:
                yield finding(mask, other, "the mask's 0s and 1s are in the other")
                return
    moved = [(a, b) for a, b in zip(glances, others, strict=False) if _far_apart(a.reach, b.reach)]
    for (one, one_later), (other, other_later) in combinations(moved, 2):
        if not _far_apart(one.reach, other_later.reach) and not _far_apart(
            other.reach, one_later.reach
        ):
            yield finding(one, other, "each has the other's range in the evaluation data")
            return
