"""Names the causes of a plan's error in plain words, with what was or can be done about each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from quant.analysis.extremes import Extremes
from quant.analysis.tails import Profile
from quant.api.recipe import name_pattern
from quant.api.report import Finding
from quant.backends.backend import Backend
from quant.evaluate.diagnosis.sources import ErrorSource
from quant.ir.graph import Tensor
from quant.ir.grid import Array, Grid, Range
from quant.ops.roles import scale_rule
from quant.plan import Plan
from quant.plan.widening import ops_around, wide_scheme

_DOMINANT = 8.0  # times the typical channel's range
_SHARED = 4.0  # times the tensor's own range
_MASK = 1000.0
_NOTABLE_SHARE = 0.1
_MOST = 3


def _dominance(profile: Profile) -> tuple[int, float]:
    widths = profile.high.peak + profile.low.peak
    live = widths[widths > 0]
    return int(np.argmax(widths)), float(widths.max() / np.median(live)) if live.size > 2 else 1.0


def mask_constants(
    extremes: Mapping[Tensor, Extremes],
    visible: Mapping[Tensor, Range],
    grids: Mapping[Tensor, Grid],
) -> Iterator[Finding]:
    masked = [
        tensor
        for tensor, seen in extremes.items()
        if seen.weakest_peak is not None and tensor in grids and tensor in visible
        if seen.range[0] < min(-_MASK, 10 * visible[tensor][0])
    ]
    if not masked:
        return
    tensor, grid = masked[0], grids[masked[0]]
    cut = grid.range[0] > 10 * visible[tensor][0]
    yield Finding(
        code="mask_constant",
        severity="info" if cut else "error",
        tensor=tensor.name,
        message=f"A mask puts {extremes[tensor].range[0]:.3g} into {len(masked)} softmax inputs"
        + ("." if cut else f", so one step is {grid.step:.3g} and the real scores round away."),
        remedy=f"Their range was cut at {grid.range[0]:.3g}, where the softmax already gives zero."
        if cut
        else "Quantize with fewbits, which cuts the range where the softmax already gives zero.",
    )


def equalized_channels(
    before: Mapping[Tensor, Profile], factors: Mapping[Tensor, Array]
) -> Iterator[Finding]:
    found = {tensor: _dominance(before[tensor]) for tensor in factors}
    dominated = [tensor for tensor, (_, ratio) in found.items() if ratio >= _DOMINANT]
    if dominated:
        tensor = max(dominated, key=lambda tensor: found[tensor][1])
        channel, ratio = found[tensor]
        yield Finding(
            code="dominant_channel",
            severity="info",
            tensor=tensor.name,
            message=f"In {len(dominated)} tensors a few channels would set the step for all. "
            f"Channel {channel} of {tensor.name} is {ratio:.0f} times as wide as a typical one.",
            remedy="The channels were equalized, and the filters around them make up for it.",
        )


def largest_causes(
    sources: list[ErrorSource],
    profiles: Mapping[Tensor, Profile],
    plan: Plan,
    target: Backend,
    degraded: bool,
) -> Iterator[Finding]:
    """A finding for each of the few sources that hold much of the error."""
    total, grids = sum(source.error for source in sources), plan.grids()
    for source in sorted(sources, key=lambda source: -source.error)[:_MOST]:
        if total > 0 and (source.error >= _NOTABLE_SHARE * total or degraded):
            code, cause = _cause(source, profiles.get(source.tensor), grids.get(source.tensor))
            remedy, change = _remedy(source, plan, target)
            yield Finding(
                code=code,
                severity="warning" if degraded else "info",
                tensor=source.tensor.name,
                message=f"About {source.error / total:.0%} of the error arises at "
                f"{source.op.layer[0]}: {cause}.",
                remedy=f"For less error, {remedy}.",
                recipe_change=change,
            )


def _remedy(source: ErrorSource, plan: Plan, target: Backend) -> tuple[str, dict[str, Any]]:
    schemes: dict[tuple[str, str], str]
    precision = plan.steps[source.op].precision
    if source.kind != "weights":
        schemes = {
            op.layer: wide_scheme(op, target) for op in ops_around(plan).get(source.tensor, ())
        }
        words = "widen the layers that write and read this tensor"
    elif precision.weight_bits < 8:
        schemes = {source.op.layer: replace(precision, weight_bits=8).scheme}
        words = "give this layer 8-bit weights"
    else:
        schemes = {source.op.layer: "float16"} if target.runs_scheme("float16") else {}
        words = "give this layer float16 weights"
    if not schemes:
        return "use effort max, or train the model with fake-quant nodes", {"effort": "max"}
    rows = [{"match": name_pattern(n), "op": kind, "scheme": s} for (n, kind), s in schemes.items()]
    return f"{words}, or set a goal", {"overrides": rows}


def _cause(source: ErrorSource, profile: Profile | None, grid: Grid | None) -> tuple[str, str]:
    if source.kind == "weights" or profile is None or grid is None:
        return "weight_rounding", f"its weights are rounded to {grid.num_bits if grid else 8} bits"
    (low, high), (first, last) = profile.span, grid.range
    if source.kind == "clipping":
        seen = f"the samples reach from {low:.3g} to {high:.3g}"
        return "clipping", f"values outside {first:.3g} to {last:.3g} are clipped, and {seen}"
    if scale_rule(source.op) == "fixed" and source.tensor in source.op.outputs:
        fixed = f"its kernel fixes the step at 1/{1 / grid.step:.0f}"
        return "fixed_scale", f"{fixed}, and its values reach only {max(-low, high):.3g}"
    if last - first >= _SHARED * (high - low) > 0:
        ratio = (last - first) / (high - low)
        return "shared_scale", f"it shares a scale with values {ratio:.0f} times as large"
    channel, ratio = _dominance(profile)
    if ratio >= _DOMINANT:
        wide = f"channel {channel} is {ratio:.0f} times as wide as a typical one"
        return "dominant_channel", f"{wide}, and sets the step for all"
    return "sensitive_layer", f"the outputs are sensitive to its step of {grid.step:.3g}"
