"""Notices evaluation data that the calibration data did not prepare the model for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from quant.analysis.extremes import Extremes, measure_extremes
from quant.api.report import Finding
from quant.data.workload import Calls
from quant.ir.graph import Model, Tensor

_SAMPLES = 16
_NOTABLE_SHARE = 0.1


def drift(
    model: Model, calibrated: Mapping[Tensor, Extremes], calls: Calls, threads: int
) -> Iterator[Finding]:
    """A finding if, in many tensors, even the average sample peaks outside the calibrated range."""
    for entry in (entry for entry in model.entries() if entry.key in calls):
        samples = calls[entry.key].spread(_SAMPLES)
        seen = measure_extremes(model, entry.index, samples, 1, threads, lambda done: None)
        excess = {}
        for tensor in (tensor for tensor in seen if tensor in calibrated):
            low, high = calibrated[tensor].range
            beyond = max(low - seen[tensor].mean_low, seen[tensor].mean_high - high)
            if beyond > 0.02 * (high - low):
                excess[tensor] = beyond / (high - low or 1)
        if len(excess) > _NOTABLE_SHARE * len(seen):
            worst = max(excess, key=lambda tensor: excess[tensor])
            yield Finding(
                code="eval_out_of_range",
                severity="warning",
                tensor=worst.name,
                message=f"Typical evaluation samples leave the calibrated range in {len(excess)} "
                f"of {len(seen)} tensors, in {worst.name} by {excess[worst]:.0%} of its width.",
                remedy="Calibrate on samples like those the model will meet, scaled the same way.",
            )
