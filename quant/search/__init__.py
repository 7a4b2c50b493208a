"""Chooses among quantized files by running them."""

from __future__ import annotations

from quant.api.recipe import Goal, Recipe
from quant.api.report import Finding
from quant.search.attempts import Attempt, Attempts
from quant.search.climb import Climb, goal_margin, goal_missed
from quant.search.quantizer import can_improve


def search(attempts: Attempts, recipe: Recipe, may_widen: bool) -> tuple[Attempt, list[Finding]]:
    quantizer = attempts.quantizer
    if not (quantizer.fit and can_improve(quantizer.model, recipe)):
        with quantizer.stages("lower"):
            only = attempts.write(quantizer.quick(recipe))
        return only, _held_to(recipe.goal, only, attempts) if recipe.goal else []
    with quantizer.stages("improve"):
        if recipe.goal:
            return Climb(attempts, recipe).reach(recipe.goal)
        if may_widen:
            return Climb(attempts, recipe).widen()
        return attempts.best(recipe, recipe.scheme), []


def _held_to(goal: Goal, only: Attempt, attempts: Attempts) -> list[Finding]:
    """Training or the scheme has settled every grid, so there is just the one file to judge."""
    measured = attempts.measure(only, attempts.workload.check)
    if (
        only.bytes <= (goal.max_bytes or only.bytes)
        and goal_margin(goal, measured, cautious=False) >= 0
    ):
        return []
    return [goal_missed([f"the only file has {only.bytes:,} bytes and {measured.sqnr_db:.1f} dB"])]
