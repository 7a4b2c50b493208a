"""Chooses among quantized files by running them."""

from __future__ import annotations

from msgspec.structs import replace

from quant.api.recipe import Recipe
from quant.api.report import Finding
from quant.search.attempts import Attempt, Attempts
from quant.search.climb import Climb
from quant.search.fastest import left_in_float
from quant.search.goals import Goals
from quant.search.ladder import fastest_rung
from quant.search.quantizer import can_improve
from quant.search.widths import WidthClimb


def search(
    attempts: Attempts, recipe: Recipe, may_widen: bool, goals: Goals | None
) -> tuple[Attempt, list[Finding]]:
    quantizer = attempts.quantizer
    may_widen &= quantizer.measures_activations  # or else nothing tells which layers to widen
    if not (quantizer.fit and can_improve(quantizer.model, recipe)):
        # The effort, training or the scheme has settled every grid, so there is just the one file.
        with quantizer.stages("lower"):
            candidate, findings = quantizer.quick(recipe), list[Finding]()
            if may_widen and (rung := fastest_rung(quantizer, candidate)).overrides():
                overrides = rung.overrides() + recipe.overrides
                candidate = quantizer.quick(replace(recipe, overrides=overrides))
                findings += [left_in_float(list(rung.changes))] if rung.changes else []
            only = attempts.write(candidate)
        return only, findings + (goals.missed(only) if goals else [])
    with quantizer.stages("improve"):
        if goals:
            climb = Climb if quantizer.measures_activations else WidthClimb
            return climb(attempts, recipe).reach(goals)
        if may_widen:
            return Climb(attempts, recipe).widen()
        return attempts.best(recipe, recipe.scheme), []
