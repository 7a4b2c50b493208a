"""Turns measurements into a verdict, and into the part of a report that any file can have."""

from __future__ import annotations

from collections.abc import Iterator

import msgspec

from quant.api.names import counted
from quant.api.report import (
    CheckedOn,
    Comparison,
    Finding,
    Judgement,
    Output,
    Port,
    Size,
)
from quant.backends.litert.releases import oldest_runtime
from quant.data.dataset import listing
from quant.evaluate.measure import Measurement, OutputError
from quant.evaluate.metrics.base import Figure
from quant.evaluate.metrics.values import Closeness
from quant.ir.graph import Model, Tensor

_WORST_SAMPLES = 8
_CLEAR_LOSS = 0.02


def _port(name: str, tensor: Tensor, signature: str | None) -> Port:
    return Port(
        name=name,
        tensor=tensor.name,
        signature=signature,
        type=tensor.dtype,
        shape=list(tensor.open_shape or tensor.shape),
        scale=tensor.grid.step if tensor.grid else None,
        zero_point=tensor.grid.zero if tensor.grid else None,
    )


def ports(model: Model) -> tuple[list[Port], list[Port]]:
    """The inputs and the outputs of every signature."""
    inputs, outputs = [], []
    for entry in model.entries():
        keys = [entry.key] * max(len(entry.input_names), len(entry.output_names))
        inputs += list(map(_port, entry.input_names, entry.subgraph.inputs, keys))
        outputs += list(map(_port, entry.output_names, entry.subgraph.outputs, keys))
    return inputs, outputs


def comparison(
    quantized: Model,
    measurement: Measurement,
    checked_on: CheckedOn,
    size: Size,
    findings: list[Finding],
) -> Comparison:
    findings = [*_degraded(measurement), *findings, *_caveats(measurement, checked_on)]
    missed = any(finding.code == "goal_missed" for finding in findings)
    return Comparison(
        verdict="goal_missed" if missed else "degraded" if measurement.degraded else "ok",
        degraded=measurement.degraded,
        loss=None if checked_on.source == "synthetic" else points(measurement.loss),
        sqnr_db=round(measurement.sqnr_db, 2),
        agreement=measurement.agreement,
        inputs=ports(quantized)[0],
        outputs=list(map(_output, measurement.outputs)),
        checked_on=checked_on,
        layers=[],
        findings=findings,
        size=size,
        latency=measurement.latency,
        min_runtime=oldest_runtime(quantized)[0],
    )


def points(loss: float) -> float:
    return round(100 * loss, 3)


def _output(error: OutputError) -> Output:
    figures = sorted(error.figures, key=lambda figure: -figure.loss)
    return Output(
        **msgspec.structs.asdict(_port(error.name, error.tensor, error.entry)),
        sqnr_db=round(error.sqnr_db, 2),
        agreement=error.agreement,
        float_accuracy=error.detail("float_accuracy"),
        accuracy=error.detail("accuracy"),
        kind=error.figures[0].metric.kind if figures else "ignore",
        loss=points(error.loss) if error.worst else None,
        degraded=error.degraded,
        worst_samples=error.worst_samples(_WORST_SAMPLES),
        judgements=[_judgement(figure, error) for figure in figures],
    )


def _judgement(figure: Figure, error: OutputError) -> Judgement:
    metric = figure.metric
    return Judgement(
        kind=metric.kind,
        part=metric.part.name,
        assumed=metric.assumed,
        measure=metric.measure,
        value=round(figure.value, 6),
        loss=points(figure.loss),
        loss_low=points(figure.low),
        loss_high=points(figure.high),
        holds=figure.loss <= error.limit or metric.kind == "state",
        details={name: round(value, 6) for name, value in figure.details.items()},
    )


def described(error: OutputError) -> str:
    """What an output loses under its worst reading, as the rest of a sentence."""
    figure = error.worst
    assert figure is not None
    metric, part = figure.metric, figure.metric.part.name
    measured = f"{metric.measure}: {figure.value:.1%}"
    if isinstance(metric, Closeness):
        return f"is far from the source's on noise ({measured})"
    return (
        f"loses an estimated {100 * figure.loss:.1f} points as {metric.kind}"
        f"{f' in {part}' if part else ''} ({measured})"
    )


def _degraded(measurement: Measurement) -> Iterator[Finding]:
    for error in sorted(measurement.outputs, key=lambda error: -error.loss):
        if error.degraded:
            yield Finding(
                code="degraded",
                severity="error",
                tensor=error.tensor.name,
                message=f"Output {error.name} {described(error)}.",
                remedy="",
            )


def _caveats(measurement: Measurement, checked_on: CheckedOn) -> Iterator[Finding]:
    """What the samples could not show."""
    count = checked_on.samples + checked_on.calibration_samples
    on_data = Measurement([output for output in measurement.outputs if not output.on_noise])
    if on_noise := [output for output in measurement.outputs if output.on_noise]:
        keys = list(dict.fromkeys(str(output.entry) for output in on_noise))
        subject = f"for {listing(keys)}, it" if on_data.outputs else "the file"
        yield Finding(
            code="little_shown",
            severity="warning",
            message=f"With no data {subject} was run only on noise. That shows that it runs, and "
            "little of whether it keeps its task.",
            remedy="Give some real samples, as calibration or as evaluation data.",
        )
    highest = max((figure.high for figure in on_data.figures), default=0.0)
    limit = max([_CLEAR_LOSS, *(output.limit for output in on_data.outputs)])
    if highest > limit and not measurement.degraded:
        yield Finding(
            code="little_shown",
            severity="warning",
            message=f"The file loses an estimated {100 * on_data.loss:.1f} points, but with "
            f"{counted(count, 'sample')} it could be {100 * highest:.1f}.",
            remedy="Give more samples, as evaluation data.",
        )
    for error in measurement.outputs:
        if error.saw_no_positive:
            shown = "nothing shows how well the file finds what it looks for"
            if made := int((~error.samples.given).sum()):
                shown = f"it was judged on {made} that were altered until it did"
            yield Finding(
                code="no_positive_sample",
                severity="warning",
                tensor=error.tensor.name,
                message=f"Output {error.name} fires on none of the {count} samples, so {shown}.",
                remedy="Add samples on which the model fires.",
            )
    if states := [o.name for o in measurement.outputs if o.figures and not o.binding]:
        yield Finding(
            code="closed_loop",
            severity="info",
            message=f"{listing(states)} was taken as state. The samples were run in order, and its "
            "stored values were fed back unconverted.",
            remedy="If it is not fed back, name its kind in the recipe's judge.",
        )
