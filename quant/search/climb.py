"""Finds the lowest rung of a ladder that is good enough, with few runs of real files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from quant.analysis.budget import run_cost
from quant.api.errors import InputError
from quant.api.recipe import Goal, Recipe
from quant.api.report import Finding
from quant.evaluate.diagnosis.sources import error_sources
from quant.evaluate.measure import Measurement, decibels
from quant.evaluate.verdict import is_degraded
from quant.ops.roles import has_role
from quant.search.attempts import Attempt, Attempts
from quant.search.ladder import Rung, build_ladder

# What `auto` wants of every output. Task metrics hold within a point from about here, well above
# the line for `degraded`. int16 layers are slow, so devices settle for less.
_AIM_DB = {"dynamic": 20.0, "w8a16": 15.0}
_AIM_SLACK_DB = 1.0
# A recurrent state keeps its errors, and slower signals than the samples add to them.
_RECURRENT_MARGIN_DB = 7.0
_MAX_GROWTH = 1.2
_SURELY_SHORT_DB = 2.0
_OVERSHOOT_DB = 2.0  # estimates are rough, and each further try is a whole build
_WIDENINGS = 3
_COSTLY = 5e8
_GOAL_SAMPLES = 512
_FLATTERY_DB = 1.0  # most of those samples took part in the fit
_GOAL_TRIES = {"balanced": 6, "max": 8}


class Climb:
    """The search over one recipe's ladder. Each rung is built at most once."""

    def __init__(self, attempts: Attempts, recipe: Recipe) -> None:
        self.attempts = attempts
        self.recipe = replace(recipe, goal=None)
        self.target = attempts.quantizer.target
        self.built: dict[int, Attempt] = {}
        self.rungs: list[Rung] = []

    def _make_ladder(self, narrow: bool) -> None:
        quantizer = self.attempts.quantizer
        draft = self.attempts.drafts(self.recipe)[1]
        profiles = draft.calibration.scaled_profiles(draft.factors)
        sources = error_sources(draft.plan, profiles, quantizer.lattices, refitted=True)
        self.rungs = build_ladder(draft.plan, sources, self.recipe, self.target, narrow)

    def _recipe(self, rung: int) -> Recipe:
        return replace(self.recipe, overrides=self.rungs[rung].overrides() + self.recipe.overrides)

    def _attempt(self, rung: int) -> Attempt:
        if rung not in self.built:
            counts = Counter(scheme for scheme, _ in self.rungs[rung].changes.values())
            changed = [f"{count} layers {scheme}" for scheme, count in counts.items()]
            label = ", ".join([self.recipe.scheme, *changed])
            self.built[rung] = self.attempts.best(self._recipe(rung), label)
        return self.built[rung]

    def _rung_for(self, known: int, gain_db: float, low: int, high: int) -> int:
        """The first rung from `low` to `high` that should be so much better than a known one."""
        wanted = self.rungs[known].error * 10 ** (-gain_db / 10)
        return next((rung for rung in range(low, high) if self.rungs[rung].error <= wanted), high)

    def widen(self) -> tuple[Attempt, list[Finding]]:
        """The recipe's own file or, if that is poor, one with the fewest wide layers."""
        aim = _AIM_DB[self.target.wide_scheme] + _RECURRENT_MARGIN_DB * self._is_recurrent()
        self._make_ladder(narrow=False)
        calls = self.attempts.workload.held_out

        def quality(rung: int) -> float:
            return self.attempts.measure(self._attempt(rung), calls).worst_db

        def degraded(rung: int) -> bool:
            return any(map(is_degraded, self.attempts.measure(self._attempt(rung), calls).outputs))

        top = len(self.rungs) - 1
        limit = _MAX_GROWTH * self.rungs[0].weight_bytes
        affordable = sum(step.weight_bytes <= limit for step in self.rungs) - 1
        rung, before = 0, decibels(1, self.rungs[0].error)
        if before < aim - _SURELY_SHORT_DB and self._is_costly():
            rung = self._rung_for(0, aim - before + _OVERSHOOT_DB, 0, affordable)
        else:
            if abs(quality(0) - aim) < _SURELY_SHORT_DB and min(map(len, calls.values())) < 16:
                calls = self.attempts.many_samples
            before = quality(0)
        for tries in range(1, _WIDENINGS + 1):
            short = aim - quality(rung)
            ceiling = top if degraded(rung) and rung >= affordable else affordable
            if rung >= ceiling or (short <= _AIM_SLACK_DB and not degraded(rung)):
                break
            rung = self._rung_for(rung, max(short, 1) + _OVERSHOOT_DB * tries, rung + 1, ceiling)
        rung = top if degraded(rung) else rung
        self._attempt(rung)
        best = max(self.built, key=lambda built: quality(built) - (built > 0) - 3 * degraded(built))
        return self.built[best], [_widened(self.rungs[best], before, quality(best))] if best else []

    def _is_recurrent(self) -> bool:
        ops = self.attempts.quantizer.model.ops()
        return any(has_role(op, "loop") or any(t.step_of for t in op.outputs) for op in ops)

    def _is_costly(self) -> bool:
        """Whether building a file only to see it fall short is worth avoiding."""
        return sum(map(run_cost, self.attempts.quantizer.model.subgraphs)) > _COSTLY

    def reach(self, goal: Goal) -> tuple[Attempt, list[Finding]]:
        """The smallest file of the goal's quality, or else the best that the goal's size allows."""
        self._make_ladder(narrow=True)
        top, missed = len(self.rungs) - 1, []
        if goal.max_bytes is not None:
            top = self._largest_within(goal.max_bytes)
            if (size := self._attempt(top).bytes) > goal.max_bytes:
                missed.append(f"the smallest file has {size:,} bytes")
        chosen = top
        if goal.min_sqnr_db is not None or goal.min_agreement is not None:
            calls = self.attempts.workload.with_fit_samples(_GOAL_SAMPLES)

            def margin(rung: int) -> float:
                attempt = self._attempt(rung)
                sure = goal_margin(goal, self.attempts.measure(attempt, calls), cautious=True)
                checked = goal_margin(
                    goal,
                    self.attempts.measure(attempt, self.attempts.workload.check),
                    cautious=False,
                )
                return min(sure, checked)

            chosen = self._lowest(margin, top)
            if margin(chosen) < 0:
                best = self.attempts.measure(self.built[chosen], calls)
                agrees = "" if best.agreement is None else f" and agreement {best.agreement:.3f}"
                missed.append(f"the best file reaches {best.sqnr_db:.1f} dB{agrees}")
        return self.built[chosen], [goal_missed(missed)] if missed else []

    def _largest_within(self, limit: int) -> int:
        def size(rung: int) -> int:
            return self.attempts.write(self.attempts.quantizer.plain(self._recipe(rung))).bytes

        low, high = 0, len(self.rungs) - 1
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if size(middle) <= limit else (low, middle - 1)
        step = 1
        while low and self._attempt(low).bytes > limit:  # fitting can add a bias to a layer
            low, step = max(low - step, 0), step * 2
        return low

    def _lowest(self, margin: Callable[[int], float], top: int) -> int:
        """Bracket the first rung with a margin of 0 dB or more, guided by the estimates."""
        failing, passing = -1, top + 1
        rung = min(min(range(len(self.rungs)), key=lambda r: len(self.rungs[r].changes)), top)
        for _ in range(_GOAL_TRIES[self.recipe.effort]):
            spare = margin(rung)
            failing, passing = (failing, rung) if spare >= 0 else (rung, passing)
            if passing - failing == 1 or (passing == rung and spare < 0.3):
                break
            guess = self._rung_for(rung, 0.2 - spare, failing + 1, passing - 1)
            # Estimates that keep erring on one side must not make the bracket creep.
            inset = (passing - failing) // 6 if failing >= 0 and passing <= top else 0
            rung = int(np.clip(guess, failing + inset, passing - inset)) if inset else guess
        if passing > top and margin(top) < 0:
            return max((built for built in self.built if built <= top), key=margin)
        return min(passing, top)


def goal_margin(goal: Goal, measured: Measurement, cautious: bool) -> float:
    """By about how many decibels a file passes the goal. Caution allows for the luck of samples."""
    margins = []
    if goal.min_sqnr_db is not None:
        sqnr_db = measured.assured_db - _FLATTERY_DB if cautious else measured.sqnr_db
        margins.append(sqnr_db - goal.min_sqnr_db)
    if goal.min_agreement is not None:
        agreement = measured.assured_agreement if cautious else measured.agreement
        if agreement is None:
            raise InputError(
                "bad_recipe",
                "Recipe field goal.min_agreement: no output of this model names a class. "
                "Use min_sqnr_db.",
                "goal.min_agreement",
            )
        # Disagreements fall in step with the error's amplitude.
        ratio = (1.002 - goal.min_agreement) / (1.002 - agreement)
        margins.append(float(20 * np.log10(ratio)))
    return min(margins, default=0.0)


def _widened(rung: Rung, before: float, after: float) -> Finding:
    counts = Counter(scheme for scheme, _ in rung.changes.values())
    names = [name for name, _ in rung.changes]
    return Finding(
        code="widened",
        severity="info",
        tensor=names[0],
        message=f"With 8 bits throughout, an output gets only about {before:.0f} dB. The "
        f"{len(names)} layers that cost most accuracy, starting with {names[0]}, were widened "
        f"({', '.join(f'{count} to {scheme}' for scheme, count in counts.items())}), "
        f"which gives {after:.1f} dB.",
        remedy="The recipe's overrides list them. For 8 bits throughout, use the scheme w8a8.",
        recipe_change={"scheme": "w8a8"},
    )


def goal_missed(reasons: list[str]) -> Finding:
    causes = "; ".join(reasons)
    return Finding(
        code="goal_missed",
        severity="error",
        message=f"The goal is out of reach, or too few samples show it: {causes}.",
        remedy="This is the nearest file. Relax the goal, give more samples, or try effort max.",
        recipe_change={"effort": "max"},
    )
