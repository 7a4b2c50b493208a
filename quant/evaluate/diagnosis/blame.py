"""A plan's sources of error, largest first, with what is needed to explain and to cure each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from quant.analysis.tails import Profile
from quant.evaluate.diagnosis.sources import ErrorSource, error_sources
from quant.ir.graph import Model, Op, Tensor
from quant.ir.grid import Grid
from quant.ops.roles import scale_rule
from quant.plan import Plan, Step
from quant.plan.widening import ops_around

Side = Literal["input", "output"]

NOTABLE_SHARE = 0.1  # of the error
DOMINANT = 8.0  # times the typical channel's range
SHARED = 4.0  # times the tensor's own range


@dataclass(frozen=True)
class Blame:
    """`lattices` has the steps of the inputs that a grid can hold exactly."""

    model: Model
    plan: Plan
    profiles: Mapping[Tensor, Profile]
    lattices: Mapping[Tensor, float]
    refitted: bool

    @cached_property
    def sources(self) -> list[ErrorSource]:
        within = error_sources(self.plan, self.profiles, self.lattices, self.refitted)
        within = [source for source in within if not self._spares_the_samples(source)]
        found = sorted([*within, *self._at_ends(), *self._at_floors()], key=lambda s: -s.error)
        # An estimate is linear and has no bound, but no source costs more than the whole task.
        return [replace(source, error=min(source.error, 1.0)) for source in found]

    @cached_property
    def total(self) -> float:
        return sum(source.error for source in self.sources)

    @cached_property
    def by_layer(self) -> dict[tuple[str, str], list[ErrorSource]]:
        layers: dict[tuple[str, str], list[ErrorSource]] = {}
        for source in self.sources:
            layers.setdefault(source.op.layer, []).append(source)
        return layers

    @cached_property
    def around(self) -> dict[Tensor, list[Op]]:
        return ops_around(self.plan)

    @cached_property
    def grids(self) -> dict[Tensor, Grid]:
        return self.plan.grids()

    @cached_property
    def _integer_ends(self) -> dict[Tensor, Side]:
        ends: dict[Tensor, Side] = {}
        for entry in self.model.entries():
            ends |= dict.fromkeys(entry.subgraph.inputs, "input")
            ends |= dict.fromkeys(entry.subgraph.outputs, "output")
        return {tensor: side for tensor, side in ends.items() if tensor in self.plan.ends}

    @cached_property
    def _coarser_ends(self) -> dict[Tensor, Grid]:
        """The ends that round more than the layers beside them."""
        inner = self.grids
        grids = {tensor: self.plan.ends[tensor] for tensor in self._integer_ends}
        return {
            t: grid for t, grid in grids.items() if t not in inner or grid.step > 2 * inner[t].step
        }

    def _spares_the_samples(self, source: ErrorSource) -> bool:
        """The fit also fears clipping on new samples, but that is no part of the measured error."""
        if source.kind != "clipping" or source.grid is None:
            return False
        (low, high), (first, last) = self.profiles[source.tensor].span, source.grid.range
        return first - source.grid.step <= low and high <= last + source.grid.step

    def _at_ends(self) -> Iterator[ErrorSource]:
        for tensor, grid in self._coarser_ends.items():
            beside = (op for op in self.plan.steps if tensor in (*op.outputs, *op.operands))
            exact = abs(self.lattices.get(tensor, 0) / grid.step - 1) < 1e-4
            if (profile := self.profiles.get(tensor)) and (op := next(beside, None)) and not exact:
                yield ErrorSource(op, tensor, "rounding", profile.rounding_error(grid.step), grid)

    def _at_floors(self) -> Iterator[ErrorSource]:
        """What a floor cuts is lost to any user of those values, so it weighs as the others do."""
        for op, step in self.plan.steps.items():
            profile = self.profiles.get(op.output) if has_fixed_grid(op, step) else None
            if profile and is_floored(step.output, profile.span[0]):
                weight = np.full_like(profile.low.weight, profile.effect.active.mean())
                cut = replace(profile.low, weight=weight).errors(np.array(-step.output.range[0]))
                yield ErrorSource(op, op.output, "clipping", float(cut.sum()), step.output)

    def ends_of(self, tensor: Tensor) -> dict[Tensor, Side]:
        """The integer inputs and outputs that hold a tensor's codes."""
        group = self.around.get(tensor)
        return {
            end: side
            for end, side in self._integer_ends.items()
            if end is tensor or (group is not None and self.around.get(end) is group)
        }

    def sharing(self, tensor: Tensor, grid: Grid) -> float:
        """How many times as wide a grid is as the tensor's own values need."""
        (low, high), (first, last) = self.profiles[tensor].span, grid.range
        return (last - first) / (high - low) if high > low else 1.0

    @cached_property
    def has_unlike_features(self) -> bool:
        inputs = (tensor for entry in self.model.entries() for tensor in entry.subgraph.inputs)
        return any(dominance(self.profiles[t])[1] >= DOMINANT for t in inputs if t in self.profiles)


def has_fixed_grid(op: Op, step: Step) -> bool:
    return scale_rule(op) == "fixed" and step.precision.is_integer


def is_floored(grid: Grid, lowest: float) -> bool:
    return lowest < grid.range[0] - 2 * grid.step


def dominance(profile: Profile) -> tuple[int, float]:
    """The widest channel, and its width over a typical one's."""
    widths = profile.high.peak + profile.low.peak
    live = widths[widths > 0]
    return int(np.argmax(widths)), float(widths.max() / np.median(live)) if live.size > 2 else 1.0
