"""Makes quantized candidates of one model, sharing the work that they have in common."""

from __future__ import annotations

from dataclasses import dataclass

from quant.calibrate.statistics import Statistics, calibrate, ranges_by_method, visible_in
from quant.graph import Model
from quant.passes.forms import best_forms
from quant.plan import Plan
from quant.plan.planner import make_plan
from quant.plan.precision import choose_precisions
from quant.recipe import INTEGER_SCHEMES, Recipe
from quant.stages import Stages
from quant.targets import TARGETS
from quant.workload import Calls


@dataclass
class Candidate:
    """A plan for a float model that has the source's function."""

    recipe: Recipe
    model: Model
    plan: Plan
    statistics: Statistics


class Quantizer:
    """Serves the recipes that differ from this one only in their overrides."""

    def __init__(
        self, model: Model, recipe: Recipe, fit: Calls, threads: int, stages: Stages
    ) -> None:
        self.target = TARGETS[recipe.target]
        self.fit = fit
        self.threads = threads
        self.stages = stages
        # A rewrite can hide what an op ignores, so that is noted first.
        visible = visible_in(model, {}, {}, recipe)
        gated = {op.input(0) for op in model.ops() if op.kind == "HARD_SWISH"}
        self.known = {tensor: visible[tensor] for tensor in gated & visible.keys()}
        self.model = best_forms(model, recipe, self.target)
        self.statistics = Statistics()
        if any(part.scheme in INTEGER_SCHEMES for part in (recipe, *recipe.overrides)):
            with stages("calibrate") as progress:
                self.statistics = calibrate(self.model, fit, recipe, threads, progress)

    def plain(self, recipe: Recipe) -> Candidate:
        visible = visible_in(self.model, self.statistics.extremes, self.known, recipe)
        ranges = ranges_by_method(self.statistics, visible, recipe)
        precisions = choose_precisions(self.model, recipe, self.target)
        plan = make_plan(self.model, precisions, ranges, recipe, self.target)
        return Candidate(recipe, self.model, plan, self.statistics)
