"""Says where a quantized model's error comes from, why, and what to do about it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from quant.analysis.calibration import Calibration
from quant.analysis.statistics import Wanted, calibrate
from quant.api.recipe import Recipe
from quant.api.report import Comparison
from quant.backends.litert.runtime import RunError
from quant.evaluate.diagnosis.blame import Blame
from quant.evaluate.diagnosis.causes import largest_causes
from quant.evaluate.diagnosis.findings import explained
from quant.evaluate.diagnosis.layers import layer_rows, worth_listing, written
from quant.evaluate.diagnosis.remedies import Remedies, Remedy
from quant.evaluate.measure import Measurement, decibels

_DIAGNOSED_SAMPLES = 64
_FOREIGN = Remedy(
    "Quantize the float model with fewbits, which widens layers until the task is kept."
)


def diagnose(
    compared: Comparison, blame: Blame, measured: Measurement, remedies: Remedies | None
) -> None:
    """Complete a comparison. Another tool's file has no recipe, and so no `remedies`."""
    compared.layers, compared.written = layer_rows(blame.plan), written(blame.plan)
    for layer in compared.layers if blame.total > 0 else ():
        share = sum(s.error for s in blame.by_layer.get((layer.name, layer.op), ())) / blame.total
        layer.error_share = round(share, 5)
        layer.sqnr_db = round(decibels(1, measured.noise * share), 1)
    compared.findings = explained(
        compared.findings,
        list(largest_causes(blame, remedies, measured.degraded)),
        remedies.for_all() if remedies and measured.degraded else _FOREIGN,
        [
            *(layer.name for layer in compared.layers),
            *(t.name for t in blame.grids if not t.is_constant),
        ],
        remedies.asked if remedies else Recipe(),
    )
    compared.layers = worth_listing(compared.layers)


def on_checked_samples(unmeasured: Calibration, measured: Measurement) -> Calibration:
    """For a model that was never calibrated. One with an op that has no float twin stays so."""
    calls = {key: samples.spread(_DIAGNOSED_SAMPLES) for key, samples in measured.subsets.items()}
    with suppress(RunError):
        statistics = calibrate(
            unmeasured.model, calls, Wanted(), unmeasured.threads, lambda _: None
        )
        return replace(unmeasured, samples=calls, statistics=statistics, base=None)
    return replace(unmeasured, samples={}, base=None)
