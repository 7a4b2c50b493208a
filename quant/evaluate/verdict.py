"""Turns measurements into a verdict, and into the part of a report that any file can have."""

from __future__ import annotations

import msgspec

from quant.api.report import CheckedOn, Comparison, Finding, Latency, Layer, Output, Port, Size
from quant.evaluate.measure import Measurement, OutputError
from quant.ir.graph import Model, Tensor

# Classifiers and detectors keep their accuracy down to about 10 dB. Masks lose it by 12.
MIN_DB = 10.0
MIN_BOUNDED_DB = 12.0
MIN_AGREEMENT = 0.9
# Above this, top classes differ only where the source itself all but ties.
TIE_DB = 25.0
# From here up, a shortfall in agreement within the samples' standard error is put down to chance.
CLOSE_DB = 15.0


def is_degraded(output: OutputError, by_class: bool = True) -> bool:
    if output.agreement is None:
        return output.sqnr_db < (MIN_BOUNDED_DB if output.bounded else MIN_DB)
    standard_error = (MIN_AGREEMENT * (1 - MIN_AGREEMENT) / len(output.noise)) ** 0.5
    chance = output.agreement + standard_error >= MIN_AGREEMENT and output.sqnr_db >= CLOSE_DB
    disagrees = output.agreement < MIN_AGREEMENT and output.sqnr_db < TIE_DB and not chance
    return (by_class and disagrees) or output.sqnr_db < MIN_DB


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
    layers: list[Layer],
    findings: list[Finding],
) -> Comparison:
    outputs, degraded = [], []
    for error in measurement.outputs:
        output = Output(
            **msgspec.structs.asdict(_port(error.name, error.tensor, error.entry)),
            sqnr_db=round(error.sqnr_db, 2),
            agreement=error.agreement,
            float_accuracy=error.float_accuracy,
            accuracy=error.accuracy,
        )
        outputs.append(output)
        # On noise a classifier has no favourite, so its top class means nothing.
        if is_degraded(error, by_class=checked_on.source != "synthetic"):
            degraded.append(_degraded(output))
    missed = any(finding.code == "goal_missed" for finding in findings)
    severities = ["error", "warning", "info"]
    return Comparison(
        verdict="goal_missed" if missed else "degraded" if degraded else "ok",
        sqnr_db=round(measurement.sqnr_db, 2),
        agreement=measurement.agreement,
        inputs=ports(quantized)[0],
        outputs=outputs,
        checked_on=checked_on,
        layers=layers,
        findings=sorted(degraded + findings, key=lambda found: severities.index(found.severity)),
        size=size,
        latency=Latency(
            float_ms=round(1e3 * measurement.float_seconds, 4),
            quantized_ms=round(1e3 * measurement.seconds, 4),
            off_xnnpack=measurement.off_xnnpack,
        ),
    )


def _degraded(output: Output) -> Finding:
    agrees = (
        "" if output.agreement is None else f", with the same top class on {output.agreement:.0%}"
    )
    return Finding(
        code="degraded",
        severity="error",
        tensor=output.tensor,
        message=f"Output {output.name} is far from the source's: {output.sqnr_db:.1f} dB{agrees}.",
        remedy="Use scheme auto at effort balanced or max, which widens the layers at fault.",
        recipe_change={"scheme": "auto", "effort": "balanced"},
    )
