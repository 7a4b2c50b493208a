"""Makes quantized candidates of one model, sharing the work that they have in common."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from msgspec.structs import replace as replace_fields

from quant.analysis.calibration import Calibration
from quant.analysis.ranges import Ranges
from quant.analysis.statistics import Statistics, Wanted, calibrate, visible_in
from quant.analysis.store import StatisticsCache
from quant.api.recipe import Recipe
from quant.api.report import Finding
from quant.backends.registry import backend_for
from quant.data.workload import Calls
from quant.evaluate.reading.task import Task
from quant.ir.graph import LayerKey, Model, Op, Tensor
from quant.ir.grid import Array
from quant.ir.precision import FLOAT32, Precision
from quant.methods.clip.decisions import keeping_decisions
from quant.methods.clip.headroom import with_headroom
from quant.methods.clip.ranges import input_lattices, range_chooser
from quant.methods.equalize import EQUALIZATION
from quant.methods.equalize.dominant import even_out
from quant.methods.equalize.solver import equalize
from quant.methods.gptq.effort import effort_of
from quant.methods.gptq.installing import install
from quant.methods.gptq.refit import Refit
from quant.methods.gptq.selection import GPTQ
from quant.methods.method import Objection, skipped
from quant.ops.registry import definition
from quant.ops.roles import (
    constant_filter,
    has_trained_grids,
    real_operands,
    real_results,
)
from quant.passes.legalize import Legalizer
from quant.passes.recognize import recognize
from quant.plan import Plan
from quant.plan.planner import make_plan
from quant.plan.precision import choose_precisions, requested_precisions
from quant.system.stages import Stages

METHODS = (EQUALIZATION, GPTQ)


@dataclass
class Candidate:
    """A plan for a float model that has the source's function."""

    recipe: Recipe
    model: Model
    plan: Plan
    calibration: Calibration
    factors: dict[Tensor, Array] = field(default_factory=dict)  # by which channels were scaled
    refitted: bool = False


def can_improve(model: Model, recipe: Recipe) -> bool:
    """Whether the effort allows it, and anything is left that training has not settled."""
    allowed = recipe.effort != "fast" and recipe.scheme != "float16"
    return allowed and not _is_settled(model)


def _is_settled(model: Model) -> bool:
    filters = (op.input(1) for op in model.ops() if constant_filter(op))
    return any(map(has_trained_grids, model.subgraphs)) and all(t.trained for t in filters)


def _hides_what_it_ignores(op: Op) -> bool:
    return any(rewrite.adds_rounding for rewrite in definition(op).rewrites)


def _spelling(model: Model) -> tuple[object, ...]:
    return tuple(op.signature for op in model.ops())


def needs_ranges(recipe: Recipe) -> bool:
    return recipe.has_integer_ops or {recipe.ends.input, recipe.ends.output} != {"float32"}


def uses_data(model: Model, recipe: Recipe) -> bool:
    return needs_ranges(recipe) or can_improve(model, recipe)


class Quantizer:
    """Serves the recipes that differ from this one only in their overrides."""

    measures_activations = True

    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        fit: Calls,
        tasks: Mapping[str | None, Task],
        threads: int,
        stages: Stages,
        cache: StatisticsCache | None = None,
    ) -> None:
        self.recipe = recipe
        self.target = backend_for(recipe)
        self.fit = fit
        self.threads = threads
        self.stages = stages
        self.cache = cache
        self.legalizer = Legalizer(recognize(model, recipe), recipe, self.target)
        # A rewrite can hide what an op ignores, so that is noted first.
        visible = visible_in(model, {}, {}, recipe)
        gated = {op.input(0) for op in model.ops() if _hides_what_it_ignores(op)}
        self.hidden = {tensor: visible[tensor] for tensor in gated & visible.keys()}
        # Whatever the overrides, the model is first measured as if there were none. So a report's
        # recipe gives the same file as the search that found it.
        plain = self._legalized(replace_fields(recipe, overrides=()))[0]
        self.logits: set[Tensor] = set()
        self.fed_back: dict[Tensor, Tensor] = {}
        for entry in plain.entries():
            task, outputs = tasks[entry.key], entry.subgraph.outputs
            self.fed_back |= {outputs[o]: entry.subgraph.inputs[i] for o, i in task.states.items()}
            self.logits |= {outputs[place] for place in task.logits()}
            self.hidden |= {outputs[place]: (low, math.inf) for place, low in task.floors().items()}
        directions = {key: task.directions for key, task in tasks.items()}
        self.base = Calibration(
            plain, recipe, fit, directions, threads, self._measured(plain), self.hidden
        )
        self.calibrations = {(True, _spelling(plain)): self.base}
        self.model = self.calibration(recipe).model

    @cached_property
    def lattices(self) -> dict[Tensor, float]:
        return input_lattices(self.model, self.fit)

    def _legalized(self, recipe: Recipe) -> tuple[Model, dict[LayerKey, Precision]]:
        asked = requested_precisions(self.legalizer.model, recipe, self.target)
        precisions = {op.layer: precision for op, precision in asked.items()}
        return self.legalizer.legalized(precisions), precisions

    def _measured(self, model: Model) -> Statistics:
        if not (self.measures_activations and self.fit and uses_data(model, self.recipe)):
            return Statistics()
        with self.stages("calibrate") as progress:
            wanted = Wanted.by(self.recipe)
            measure = partial(calibrate, model, self.fit, wanted, self.threads, progress)
            return self.cache.get(model, self.fit, wanted, measure) if self.cache else measure()

    def calibration(self, recipe: Recipe) -> Calibration:
        """The model as legalized for a recipe. It is measured anew only if it needs new ranges."""
        if not recipe.overrides:
            return self.base
        model, precisions = self._legalized(recipe)
        known = set(self.base.model.tensors())
        integer = (op for op in model.ops() if precisions.get(op.layer, FLOAT32).is_integer)
        ranged = (t for op in integer for t in (*real_operands(op), *real_results(op)))
        covered = all(tensor in known or tensor.is_constant for tensor in ranged)
        if (key := (covered, _spelling(model))) not in self.calibrations:
            statistics = self.base.statistics if covered else self._measured(model)
            self.calibrations[key] = replace(
                self.base, model=model, statistics=statistics, base=self.base
            )
        return self.calibrations[key]

    def _plan(self, model: Model, ranges: Ranges, recipe: Recipe) -> Plan:
        ranges = keeping_decisions(model, replace(ranges, fed_back=self.fed_back), self.logits)
        precisions = choose_precisions(model, recipe, self.target)
        return make_plan(model, precisions, ranges, recipe, self.target)

    def plain(self, recipe: Recipe) -> Candidate:
        """Ranges by the recipe's method, and weights rounded to the nearest code."""
        seen = self.calibration(recipe)
        return Candidate(recipe, seen.model, self._plan(seen.model, seen.ranges(), recipe), seen)

    def quick(self, recipe: Recipe) -> Candidate:
        """The plain candidate, with what can be gained from the extremes alone."""
        seen = self.calibration(recipe)
        model, ranges, extremes = seen.model, seen.ranges(), seen.statistics.extremes
        factors: dict[Tensor, Array] = {}
        if recipe.activations.method == "auto" and recipe.scheme in ("w8a8", "w4a8"):
            if (recipe.activations.num_bits or 8) == 8:
                ranges.spans = {**ranges.spans, **with_headroom(model, extremes, seen.visible)}
            if recipe.weights.per_axis:
                model, factors, spans = even_out(model, extremes, seen.visible)
                ranges.spans = {**ranges.spans, **spans}
        return Candidate(recipe, model, self._plan(model, ranges, recipe), seen, factors)

    def balanced(self, plain: Candidate, equalized: bool = True) -> Candidate:
        """Channels scaled and ranges chosen by their effect on the outputs."""
        recipe, model, seen = plain.recipe, plain.model, plain.calibration
        ranges, factors = seen.ranges(), dict[Tensor, Array]()
        if EQUALIZATION.applies(plain.plan, model, recipe):
            if equalized:
                model, factors = equalize(model, plain.plan, seen.profiles)
            profiles = seen.scaled_profiles(factors)
            ranges.spans = {**ranges.spans, **{tensor: profiles[tensor].span for tensor in factors}}
            ranges.choose = range_chooser(model, profiles, self.lattices)
        return Candidate(recipe, model, self._plan(model, ranges, recipe), seen, factors)

    def refitted(self, draft: Candidate) -> Candidate:
        """The same ranges, with filters and biases fitted to them."""
        effort, profiles = effort_of(self.recipe), draft.calibration.scaled_profiles(draft.factors)
        with self.stages("improve") as progress:
            refit = Refit(draft.model, draft.plan, profiles, effort, self.threads)
            model, plan = install(draft.model, draft.plan, refit.fits(self.fit, progress))
        return replace(draft, model=model, plan=plan, refitted=True)

    def skipped_methods(self, candidate: Candidate) -> list[Finding]:
        """Why a method that the effort asks for did not run, on the model or on some layers."""
        recipe, model = candidate.recipe, candidate.model
        if not can_improve(model, recipe):
            return []
        if not self.fit:
            return [skipped("GPTQ", Objection("there is no data", "Give calibration data."))]
        return [
            found for method in METHODS for found in method.findings(candidate.plan, model, recipe)
        ]
