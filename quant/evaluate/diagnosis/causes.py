"""Names the causes of a plan's error in plain words, with what was or can be done about each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from quant.analysis.extremes import Extremes
from quant.analysis.tails import Profile
from quant.api.names import counted
from quant.api.recipe import name_pattern
from quant.api.report import Finding
from quant.backends.backend import Backend
from quant.evaluate.diagnosis.blame import (
    DOMINANT,
    NOTABLE_SHARE,
    SHARED,
    Blame,
    dominance,
    has_fixed_grid,
    is_floored,
)
from quant.evaluate.diagnosis.remedies import Remedies
from quant.evaluate.diagnosis.sources import ErrorSource
from quant.ir.graph import Tensor
from quant.ir.grid import EVERYTHING, Array, Grid, Range
from quant.ops.roles import filter_layout, scale_rule
from quant.plan import Plan
from quant.plan.widening import wide_scheme

_MASK = 1000.0
_MOST = 3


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
        message=f"A mask puts {extremes[tensor].range[0]:.3g} into "
        + counted(len(masked), "softmax input")
        + ("." if cut else f", so one step is {grid.step:.3g} and the real scores round away."),
        remedy=f"Their range was cut at {grid.range[0]:.3g}, where the softmax already gives zero."
        if cut
        else "Quantize with fewbits, which cuts the range where the softmax already gives zero.",
    )


def equalized_channels(
    before: Mapping[Tensor, Profile], factors: Mapping[Tensor, Array]
) -> Iterator[Finding]:
    found = {tensor: dominance(before[tensor]) for tensor in factors}
    dominated = [tensor for tensor, (_, ratio) in found.items() if ratio >= DOMINANT]
    if dominated:
        tensor = max(dominated, key=lambda tensor: found[tensor][1])
        channel, ratio = found[tensor]
        yield Finding(
            code="dominant_channel",
            severity="info",
            tensor=tensor.name,
            message=f"In {counted(len(dominated), 'tensor')} a few channels would set the step "
            f"for all. Channel {channel} of {tensor.name} is {ratio:.0f} times as wide as a "
            "typical one.",
            remedy="The channels were equalized, and the filters around them make up for it.",
        )


def floors(
    plan: Plan,
    spans: Mapping[Tensor, Range],
    visible: Mapping[Tensor, Range],
    target: Backend | None,
) -> Iterator[Finding]:
    """Kernels whose fixed grid the samples' values leave. Another tool's file has no target."""
    for op, step in plan.steps.items():
        if not has_fixed_grid(op, step) or op.output not in spans:
            continue
        grid, (name, kind) = step.output, op.layer
        lowest = max(spans[op.output][0], visible.get(op.output, EVERYTHING)[0])
        if is_floored(grid, lowest):
            scheme = wide_scheme(op, target) if target else "float32"
            row = {"match": name_pattern(name), "op": kind, "scheme": scheme}
            yield Finding(
                code="fixed_range",
                severity="warning",
                tensor=op.output.name,
                message=f"The {grid.dtype} kernel of {kind} at {name} has a floor at "
                f"{grid.range[0]:.2f}, and the samples reach {lowest:.3g}.",
                remedy=f"Move this layer to {scheme}, which has no floor.",
                recipe_change={"overrides": [row]} if target else None,
            )


def largest_causes(blame: Blame, remedies: Remedies | None, degraded: bool) -> Iterator[Finding]:
    """A finding for each of the few layers that hold much of the error."""
    layers = sorted(blame.by_layer.values(), key=lambda sources: -sum(s.error for s in sources))
    for place, sources in enumerate(layers[:_MOST] if blame.total > 0 else ()):
        share, largest = sum(source.error for source in sources) / blame.total, sources[0]
        if share < NOTABLE_SHARE and (place or not degraded):
            return
        if largest.kind == "clipping" and scale_rule(largest.op) == "fixed":
            continue  # `floors` names it
        code, cause = _cause(largest, blame)
        remedy = remedies and remedies.for_some(sources)
        advice = [remedy.text] if remedy else []
        if code == "dominant_channel" and blame.has_unlike_features:
            advice.append("Scaling each feature to a like range before the model helps too.")
        yield Finding(
            code=code,
            severity="warning" if degraded else "info",
            tensor=largest.tensor.name,
            message=f"An estimated {share:.0%} of the error arises at "
            f"{largest.op.layer[0]}: {cause}.",
            remedy=" ".join(advice),
            recipe_change=remedy.change if remedy else None,
        )


def _cause(source: ErrorSource, blame: Blame) -> tuple[str, str]:
    if source.grid is None:
        return _weights_cause(source, blame)
    profile, grid = blame.profiles[source.tensor], source.grid
    (low, high), (first, last) = profile.span, grid.range
    own = source.tensor in source.op.outputs
    subject = "its result" if own else f"its input {source.tensor.name}"
    if source.kind == "clipping":
        held = f"{subject} is cut at {first:.3g} and {last:.3g}"
        return "clipping", f"{held}, and the samples reach from {low:.3g} to {high:.3g}"
    if scale_rule(source.op) == "fixed" and own:
        fixed = f"its kernel fixes the step at 1/{1 / grid.step:.0f}"
        return "fixed_scale", f"{fixed}, and its values reach only {max(-low, high):.3g}"
    if (ratio := blame.sharing(source.tensor, grid)) >= SHARED:
        return "shared_scale", f"the grid of {subject} is {ratio:.0f} times as wide as its values"
    channel, ratio = dominance(profile)
    if ratio >= DOMINANT:
        wide = f"channel {channel} of {subject} is {ratio:,.0f} times as wide as a typical one"
        return "dominant_channel", f"{wide}, and sets the step for all"
    return "sensitive_layer", f"the outputs are sensitive to the step of {subject}, {grid.step:.3g}"


def _weights_cause(source: ErrorSource, blame: Blame) -> tuple[str, str]:
    grid, features = blame.grids.get(source.tensor), blame.profiles.get(source.op.input(0))
    bits = grid.num_bits if grid else 8
    channel, ratio = dominance(features) if features else (0, 1.0)
    if bits == 8 and ratio >= 2**bits / DOMINANT and filter_layout(source.op) == "dense":
        wide = f"channel {channel} of its input is {ratio:,.0f} times as wide as a typical one"
        return "dominant_channel", f"{wide}, so that its small weights round away"
    return "weight_rounding", f"its weights are rounded to {bits} bits"
