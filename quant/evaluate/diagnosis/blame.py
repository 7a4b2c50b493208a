"""A plan's sources of error, largest first, with what is needed to explain and to cure each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from quant.analysis.tails import Profile
from quant.evaluate.diagnosis.sources import ErrorSource, error_sources
from quant.ir.graph import Model, Op, Tensor
from quant.ir.grid import Grid
from quant.plan import Plan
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
        return sorted([*within, *self._at_ends()], key=lambda source: -source.error)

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
    def grids(self) -> dict[Tensor, Grid]:
        return self._inner_grids | self._coarser_ends

    @cached_property
    def around(self) -> dict[Tensor, list[Op]]:
        return ops_around(self.plan)

    @cached_property
    def _inner_grids(self) -> dict[Tensor, Grid]:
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
        inner = self._inner_grids
        grids = {tensor: self.plan.ends[tensor] for tensor in self._integer_ends}
        return {
            t: grid for t, grid in grids.items() if t not in inner or grid.step > 2 * inner[t].step
        }

    def _at_ends(self) -> Iterator[ErrorSource]:
        for tensor, grid in self._coarser_ends.items():
            beside = (op for op in self.plan.steps if tensor in (*op.outputs, *op.operands))
            exact = abs(self.lattices.get(tensor, 0) / grid.step - 1) < 1e-4
            if (profile := self.profiles.get(tensor)) and (op := next(beside, None)) and not exact:
                yield ErrorSource(op, tensor, "rounding", profile.rounding_error(grid.step))

    def ends_of(self, tensor: Tensor) -> dict[Tensor, Side]:
        """The integer inputs and outputs that hold a tensor's codes."""
        group = self.around.get(tensor)
        return {
            end: side
            for end, side in self._integer_ends.items()
            if end is tensor or (group is not None and self.around.get(end) is group)
        }

    def is_input(self, tensor: Tensor) -> bool:
        return any(tensor in entry.subgraph.inputs for entry in self.model.entries())

    def sharing(self, tensor: Tensor) -> float:
        """How many times as wide its grid is as its own values need."""
        (low, high), (first, last) = self.profiles[tensor].span, self.grids[tensor].range
        return (last - first) / (high - low) if high > low else 1.0


def dominance(profile: Profile) -> tuple[int, float]:
    """The widest channel, and its width over a typical one's."""
    widths = profile.high.peak + profile.low.peak
    live = widths[widths > 0]
    return int(np.argmax(widths)), float(widths.max() / np.median(live)) if live.size > 2 else 1.0
