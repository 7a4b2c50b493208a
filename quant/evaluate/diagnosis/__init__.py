"""Says where a quantized model's error comes from, and why."""

from __future__ import annotations

from collections.abc import Mapping

from quant.analysis.tails import Profile
from quant.api.report import Finding, Layer
from quant.backends.backend import Backend
from quant.evaluate.diagnosis.causes import largest_causes
from quant.evaluate.diagnosis.sources import error_sources, rank_layers
from quant.evaluate.measure import Measurement
from quant.evaluate.tables import layer_rows
from quant.ir.graph import Tensor
from quant.plan import Plan


def diagnose(
    plan: Plan,
    profiles: Mapping[Tensor, Profile],
    lattices: Mapping[Tensor, float],
    measured: Measurement,
    *,
    refitted: bool,
    target: Backend,
) -> tuple[list[Layer], list[Finding]]:
    """The layers with their shares of the error, and findings on the largest."""
    layers, sources = layer_rows(plan), error_sources(plan, profiles, lattices, refitted)
    rank_layers(layers, sources, measured)
    return layers, list(largest_causes(sources, profiles, plan, target, measured.degraded))
