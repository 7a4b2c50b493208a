"""Makes quantized candidates of one model, sharing the work that they have in common."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from quant.analysis.budget import BUDGETS
from quant.analysis.ranges import Ranges
from quant.analysis.statistics import Statistics, Wanted, calibrate, ranges_by_method, visible_in
from quant.analysis.store import StatisticsCache
from quant.analysis.tails import Profile, measure_profiles
from quant.api.recipe import Recipe
from quant.backends.litert.runtime import default_kernels
from quant.backends.registry import BACKENDS
from quant.data.workload import Calls
from quant.ir.edit import clone
from quant.ir.graph import Model, Op, Tensor
from quant.ir.grid import Array, Range
from quant.methods.clip.headroom import with_headroom
from quant.methods.clip.ranges import input_lattices, range_chooser
from quant.methods.equalize.dominant import even_out
from quant.methods.equalize.solver import equalize
from quant.methods.gptq.refit import can_refit, refit
from quant.ops.registry import definition
from quant.ops.roles import constant_filter, shared_filters
from quant.passes.legalize import legalize
from quant.plan import Plan
from quant.plan.planner import make_plan
from quant.plan.precision import choose_precisions
from quant.system.stages import Stages


@dataclass
class Candidate:
    """A plan for a float model that has the source's function."""

    recipe: Recipe
    model: Model
    plan: Plan
    factors: dict[Tensor, Array] = field(default_factory=dict)  # by which channels were scaled
    refitted: bool = False


def can_improve(model: Model, recipe: Recipe) -> bool:
    """Whether the effort allows it, and anything is left that training has not settled."""
    filters = [op.input(1) for op in model.ops() if constant_filter(op)]
    marked = any(op.trained_grid for op in model.ops())
    settled = marked and all(tensor.trained for tensor in filters)
    allowed = recipe.effort != "fast" and recipe.scheme != "float16"
    return allowed and not settled and default_kernels(model) == "xnnpack"


def _hides_what_it_ignores(op: Op) -> bool:
    return any(rewrite.adds_rounding for rewrite in definition(op).rewrites)


def uses_data(model: Model, recipe: Recipe) -> bool:
    integer_ends = {recipe.ends.input, recipe.ends.output} != {"float32"}
    return recipe.has_integer_ops or integer_ends or can_improve(model, recipe)


class Quantizer:
    """Serves the recipes that differ from this one only in their overrides."""

    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        fit: Calls,
        threads: int,
        stages: Stages,
        cache: StatisticsCache | None = None,
    ) -> None:
        self.recipe = recipe
        self.target = BACKENDS[recipe.target]
        self.fit = fit
        self.threads = threads
        self.stages = stages
        self.budget = BUDGETS["max" if recipe.effort == "max" else "balanced"]
        # A rewrite can hide what an op ignores, so that is noted first.
        visible = visible_in(model, {}, {}, recipe)
        gated = {op.input(0) for op in model.ops() if _hides_what_it_ignores(op)}
        self.known = {tensor: visible[tensor] for tensor in gated & visible.keys()}
        self.model = legalize(model, recipe, self.target)
        self.statistics = Statistics()
        if fit and uses_data(model, recipe):
            with stages("calibrate") as progress:
                wanted = Wanted.by(recipe)
                measure = partial(calibrate, self.model, fit, wanted, threads, progress)
                self.statistics = (
                    cache.get(self.model, fit, wanted, measure) if cache else measure()
                )

    @cached_property
    def visible(self) -> dict[Tensor, Range]:
        return visible_in(self.model, self.statistics.extremes, self.known, self.recipe)

    @cached_property
    def lattices(self) -> dict[Tensor, float]:
        return input_lattices(self.model, self.fit)

    @cached_property
    def profiles(self) -> dict[Tensor, Profile]:
        visible, extremes = self.visible, self.statistics.extremes
        return measure_profiles(self.model, self.fit, extremes, visible, self.budget, self.threads)

    def scaled_profiles(self, factors: dict[Tensor, Array]) -> dict[Tensor, Profile]:
        return self.profiles | {t: self.profiles[t].scaled(by) for t, by in factors.items()}

    def spans(self, factors: dict[Tensor, Array]) -> dict[Tensor, Range]:
        """The ranges that the activations take once their channels are scaled."""
        spans = self.statistics.spans
        for tensor, by in factors.items():
            seen = self.statistics.extremes[tensor]
            spans[tensor] = float((seen.lows[0] * by).min()), float((seen.highs[0] * by).max())
        return spans

    def _plan(self, model: Model, ranges: Ranges, recipe: Recipe) -> Plan:
        precisions = choose_precisions(model, recipe, self.target)
        return make_plan(model, precisions, ranges, recipe, self.target)

    def plain(self, recipe: Recipe) -> Candidate:
        """Ranges by the recipe's method, and weights rounded to the nearest code."""
        ranges = ranges_by_method(self.statistics, self.visible, recipe)
        return Candidate(recipe, self.model, self._plan(self.model, ranges, recipe))

    def quick(self, recipe: Recipe) -> Candidate:
        """The plain candidate, with what can be gained from the extremes alone."""
        ranges = ranges_by_method(self.statistics, self.visible, recipe)
        model, factors, extremes = self.model, dict[Tensor, Array](), self.statistics.extremes
        if recipe.activations.method == "auto" and recipe.scheme in ("w8a8", "w4a8"):
            if (recipe.activations.num_bits or 8) == 8:
                ranges.spans = {**ranges.spans, **with_headroom(model, extremes, self.visible)}
            if recipe.weights.per_axis:
                model, factors, spans = even_out(model, extremes, self.visible)
                ranges.spans = {**ranges.spans, **spans}
        return Candidate(recipe, model, self._plan(model, ranges, recipe), factors)

    def balanced(self, plain: Candidate, equalized: bool = True) -> Candidate:
        """Channels scaled and ranges chosen by their effect on the outputs."""
        recipe, model, factors = plain.recipe, self.model, dict[Tensor, Array]()
        ranges = ranges_by_method(self.statistics, self.visible, recipe)
        if recipe.activations.method == "auto":  # a named method is for the tensors as they are
            if equalized:
                model, factors = equalize(self.model, plain.plan, self.profiles)
            profiles = self.scaled_profiles(factors)
            ranges.spans = {**ranges.spans, **{tensor: profiles[tensor].span for tensor in factors}}
            ranges.choose = range_chooser(model, profiles, self.lattices)
        return Candidate(recipe, model, self._plan(model, ranges, recipe), factors)

    def refitted(self, draft: Candidate) -> Candidate:
        """The same ranges, with filters and biases fitted to them."""
        model = clone(draft.model)
        pairs = zip(draft.model.ops(), model.ops(), strict=True)
        plan = replace(
            draft.plan, steps={new: replace(draft.plan.steps[old]) for old, new in pairs}
        )
        shared, profiles = shared_filters(model), self.scaled_profiles(draft.factors)
        for entry in model.entries():
            if entry.key in self.fit and can_refit(entry.subgraph):
                samples = self.fit[entry.key].spread(self.budget.refit_samples(entry.subgraph))
                with self.stages("improve") as progress:
                    refit(
                        entry.subgraph,
                        plan,
                        samples,
                        profiles,
                        shared,
                        self.budget,
                        self.threads,
                        progress,
                    )
        return replace(draft, model=model, plan=plan, refitted=True)
