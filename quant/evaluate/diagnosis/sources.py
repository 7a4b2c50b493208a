"""Estimates the output error that each rounding in a plan causes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from quant.analysis.tails import Profile
from quant.ir.graph import Op, Tensor
from quant.ir.grid import Grid
from quant.ops.roles import constant_filter, real_operands, rounds, scale_rule, softmax_inputs
from quant.plan import Plan, Step

# A scale per row, chosen at run time, loses about this share of what one fixed grid does.
DYNAMIC_SHARE = 0.2
_REQUANTIZED = 2.0  # a reader's step over the writer's, from which it is a rounding of its own


@dataclass(frozen=True)
class ErrorSource:
    """`error` is an estimated share of the task. `op` is the layer that it is charged to."""

    op: Op
    tensor: Tensor
    kind: Literal["rounding", "clipping", "weights"]
    error: float
    grid: Grid | None = None  # of an activation


def error_sources(
    plan: Plan, profiles: Mapping[Tensor, Profile], lattices: Mapping[Tensor, float], refitted: bool
) -> list[ErrorSource]:
    """`lattices` has the steps of the inputs that a grid can hold exactly."""
    sources: list[ErrorSource] = []
    steps: dict[Tensor, float] = {}  # the coarsest to which each tensor was rounded so far
    logits = softmax_inputs(plan.steps)

    def charge(op: Op, tensor: Tensor, grid: Grid, clips: bool = True) -> None:
        profile, exact = profiles.get(tensor), abs(lattices.get(tensor, 0) / grid.step - 1) < 1e-4
        if profile and not exact:
            rounding = profile.rounding_error(grid.step)
            sources.append(ErrorSource(op, tensor, "rounding", rounding, grid))
            if clips and tensor not in logits:
                sources.append(
                    ErrorSource(op, tensor, "clipping", profile.clipping_error(grid.range), grid)
                )

    for op, step in plan.steps.items():
        if op.trained_grid:  # the source rounds here too
            steps[op.output] = np.inf
            continue
        for tensor, grid in zip(op.inputs, step.inputs, strict=True):
            if tensor and grid and not tensor.is_constant:
                if tensor not in steps:
                    charge(op, tensor, grid)
                elif grid.step >= _REQUANTIZED * steps[tensor]:
                    charge(op, tensor, grid, clips=False)
                steps[tensor] = max(steps.get(tensor, 0), grid.step)
        looks_up = all(tensor.is_constant for tensor in real_operands(op))
        for tensor, grid in zip(op.outputs, step.outputs, strict=True):
            if grid:
                steps[tensor] = grid.step
                if rounds(op) or looks_up:
                    charge(op, tensor, grid, clips=scale_rule(op) != "fixed")
        if (error := _weight_error(op, step, profiles, refitted)) is not None:
            sources.append(ErrorSource(op, op.input(1), "weights", error))
    return sources


def _weight_error(
    op: Op, step: Step, profiles: Mapping[Tensor, Profile], refitted: bool
) -> float | None:
    filter = constant_filter(op)
    if filter is None or (grid := step.inputs[filter.index]) is None or op.output not in profiles:
        return None
    weights, effect = op.input(filter.index), profiles[op.output].effect
    if filter.layout == "table":
        return float(effect.active.sum() * np.mean(grid.scale**2) / 12)
    source = profiles.get(op.input(filter.source))
    channels = len(effect.active)
    if source is None:
        return None
    taps = weights.size // op.output.shape[-1]
    noise = np.resize((grid.scale.mean(axis=1) if grid.block else grid.scale) ** 2 / 12, channels)
    noise *= taps * (taps > 1 and weights.trained is None)
    variance, offset = source.effect.variance, source.effect.mean**2
    if filter.layout != "depthwise" or len(variance) != channels:
        variance, offset = variance.mean(), offset.mean()
    # Uncorrected, the inputs' mean shifts every position of a channel the same way.
    error = noise @ (effect.active * variance + (0 if refitted else effect.coherent * offset))
    if step.precision.compute == "dynamic":
        error += DYNAMIC_SHARE * source.rounding_error((source.span[1] - source.span[0]) / 255)
    return float(error)
