"""All that is measured of one legalized model. Each part is measured when it is first needed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from quant.analysis.budget import BUDGETS, Budget
from quant.analysis.ranges import Ranges
from quant.analysis.sensitivity import Directions
from quant.analysis.statistics import Statistics, ranges_by_method, visible_in
from quant.analysis.tails import Profile, measure_profiles
from quant.api.recipe import Recipe
from quant.data.workload import Calls
from quant.ir.graph import Model, Tensor
from quant.ir.grid import Array, Range


@dataclass(eq=False)
class Calibration:
    """`base` is another spelling of the model, whose figures hold for the tensors they share."""

    model: Model
    recipe: Recipe
    samples: Calls
    directions: Mapping[str | None, Directions]
    threads: int
    statistics: Statistics
    hidden: Mapping[Tensor, Range]  # what readers ignore, where a rewrite no longer shows it
    base: Calibration | None = None

    @property
    def budget(self) -> Budget:
        return BUDGETS[self.recipe.effort]

    @cached_property
    def visible(self) -> dict[Tensor, Range]:
        return visible_in(self.model, self.statistics.extremes, self.hidden, self.recipe)

    @cached_property
    def profiles(self) -> dict[Tensor, Profile]:
        if self.base and self.statistics is self.base.statistics:
            return self.base.profiles
        extremes = self.statistics.extremes
        if not extremes:
            return {}
        return measure_profiles(
            self.model,
            self.samples,
            self.directions,
            extremes,
            self.visible,
            self.budget,
            self.threads,
        )

    def scaled_profiles(self, factors: Mapping[Tensor, Array]) -> dict[Tensor, Profile]:
        return self.profiles | {t: self.profiles[t].scaled(by) for t, by in factors.items()}

    def spans(self, factors: Mapping[Tensor, Array]) -> dict[Tensor, Range]:
        """The ranges that the activations take once their channels are scaled."""
        spans = self.statistics.spans
        for tensor, by in factors.items():
            seen = self.statistics.extremes[tensor]
            spans[tensor] = float((seen.lows[0] * by).min()), float((seen.highs[0] * by).max())
        return spans

    def ranges(self) -> Ranges:
        """By the recipe's method."""
        return ranges_by_method(self.statistics, self.visible, self.recipe)
