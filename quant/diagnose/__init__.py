"""Says where a quantized model's error comes from, and why."""

from __future__ import annotations

from collections.abc import Mapping

from quant.check.measure import Measurement
from quant.check.verdict import is_degraded
from quant.diagnose.causes import largest_causes
from quant.diagnose.sources import error_sources, rank_layers
from quant.graph import Tensor
from quant.improve.tails import Profile
from quant.plan import Plan
from quant.report import Finding, Layer
from quant.tables import layer_rows
from quant.targets import Target


def diagnose(
    plan: Plan,
    profiles: Mapping[Tensor, Profile],
    lattices: Mapping[Tensor, float],
    measured: Measurement,
    *,
    refitted: bool,
    target: Target,
) -> tuple[list[Layer], list[Finding]]:
    """The layers with their shares of the error, and findings on the largest."""
    layers, sources = layer_rows(plan), error_sources(plan, profiles, lattices, refitted)
    rank_layers(layers, sources, measured)
    degraded = any(map(is_degraded, measured.outputs))
    return layers, list(largest_causes(sources, profiles, plan, target, degraded))
