"""Finds the lowest rung of a ladder that is good enough, with few runs of real files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from quant.analysis.budget import run_cost
from quant.api.recipe import LayerScheme, Recipe
from quant.api.report import Finding
from quant.evaluate.diagnosis.sources import error_sources
from quant.evaluate.measure import MAX_LOSS, decibels
from quant.ir.graph import LayerKey
from quant.ops.roles import has_role
from quant.search.attempts import Attempt, Attempts
from quant.search.fastest import left_in_float
from quant.search.goals import Goals
from quant.search.ladder import Rung, build_ladder

# What `auto` lets a file lose: a point, less room for the estimate's own error. int16 layers are
# slow, so devices settle for the whole point.
AIM = 0.007
_DEVICE_AIM = 0.01
# A recurrent state keeps its errors, and slower signals than the samples add to them.
_RECURRENT_SHARE = 0.5
_MAX_GROWTH = 1.2
_SURELY_SHORT_DB = 6.0
_SLACK_DB = 4.0  # estimates are rough, and each further try is a whole build
_WORTH_WIDENING = 1.25  # a wider file must divide the loss by this
_TRIES = 4
_COSTLY = 5e8
_GOAL_SLACK_DB = 0.4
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
        self.rungs = build_ladder(quantizer, draft, sources, narrow)

    def _recipe(self, rung: int) -> Recipe:
        return replace(self.recipe, overrides=self.rungs[rung].overrides() + self.recipe.overrides)

    def _attempt(self, rung: int) -> Attempt:
        if rung not in self.built:
            counts = Counter(scheme for scheme, _ in self.rungs[rung].changes.values())
            changed = [f"{count} layers {scheme}" for scheme, count in counts.items()]
            if bare := self.rungs[rung].bare_gates:
                changed.append(f"{len(bare)} bare gates")
            label = ", ".join([self.recipe.scheme, *changed])
            self.built[rung] = self.attempts.best(self._recipe(rung), label)
        return self.built[rung]

    def _rung_for(self, known: int, gain_db: float, low: int, high: int) -> int:
        """The first rung from `low` to `high` that should be so much better than a known one."""
        wanted = self.rungs[known].error * 10 ** (-gain_db / 10)
        return next((rung for rung in range(low, high) if self.rungs[rung].error <= wanted), high)

    def widen(self) -> tuple[Attempt, list[Finding]]:
        """The recipe's own file or, if that loses too much, the cheapest that keeps the task."""
        aim = _DEVICE_AIM if self.target.wide_scheme == "w8a16" else AIM
        aim *= _RECURRENT_SHARE if self._is_recurrent() else 1
        self._make_ladder(narrow=False)

        def loss(rung: int) -> float:
            attempt = self._attempt(rung)
            judged = self.attempts.judge(attempt, MAX_LOSS).wary_loss
            if judged > MAX_LOSS or not self.attempts.workload.evaluation:
                return judged
            checked = self.attempts.check(attempt)
            return checked.loss if checked.degraded else judged

        top, limit = len(self.rungs) - 1, _MAX_GROWTH * self.rungs[0].weight_bytes
        affordable = sum(rung.weight_bytes <= limit for rung in self.rungs) - 1
        start, short = 0, decibels(self.rungs[0].error, aim)
        if short > _SURELY_SHORT_DB and self._is_costly():
            start = self._rung_for(0, short, 0, affordable)
        best = self._lowest(lambda r: decibels(aim, loss(r)), start, affordable, _TRIES, _SLACK_DB)
        # More bytes are spent only on a file that would not be fit to ship without them.
        if loss(best) > MAX_LOSS and top > affordable and loss(top) * _WORTH_WIDENING < loss(best):
            enough = max(_DEVICE_AIM, loss(top) * _WORTH_WIDENING)
            best = self._lowest(lambda r: decibels(enough, loss(r)), affordable, top, _TRIES, 1)
        if loss(best) > aim:
            ceiling = loss(best) * _WORTH_WIDENING
            ceiling = min(ceiling, MAX_LOSS) if loss(best) <= MAX_LOSS else ceiling
            best = min(rung for rung in self.built if loss(rung) <= ceiling)
        for_speed = self.rungs[0].changes
        findings = [left_in_float(list(for_speed))] if for_speed else []
        changes = self.rungs[best].changes.items()
        if widened := {key: new[0] for key, new in changes if new != for_speed.get(key)}:
            losses = {
                rung: self.attempts.judge(self.built[rung]).loss
                for rung in {0, best} & {*self.built}
            }
            findings.append(_widened(widened, losses.get(0), losses[best]))
        return self.built[best], findings

    def _is_recurrent(self) -> bool:
        ops = self.attempts.quantizer.model.ops()
        return any(has_role(op, "loop") or any(t.step_of for t in op.outputs) for op in ops)

    def _is_costly(self) -> bool:
        """Whether building a file only to see it fall short is worth avoiding."""
        return sum(map(run_cost, self.attempts.quantizer.model.subgraphs)) > _COSTLY

    def reach(self, goals: Goals) -> tuple[Attempt, list[Finding]]:
        """The smallest file of the goal's quality, or else the best that the goal's size allows."""
        self._make_ladder(narrow=True)
        chosen = top = len(self.rungs) - 1
        if (limit := goals.goal.max_bytes) is not None:
            chosen = top = self._largest_within(limit)
        if goals.asks_quality:
            start = min(min(range(len(self.rungs)), key=lambda r: len(self.rungs[r].changes)), top)
            tries = _GOAL_TRIES[self.recipe.effort]

            def margin(rung: int) -> float:
                return min(goals.margin(self._attempt(rung)), goals.soundness(self._attempt(rung)))

            chosen = self._lowest(margin, start, top, tries, _GOAL_SLACK_DB)
        return self._attempt(chosen), goals.missed(self._attempt(chosen))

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

    def _lowest(
        self, margin: Callable[[int], float], rung: int, top: int, tries: int, slack_db: float
    ) -> int:
        """Bracket the first rung with a margin of 0 dB or more, guided by the estimates.

        The search ends at one that has under `slack_db` to spare. If none passes, it is the best.
        """
        failing, passing = -1, top + 1
        for turn in range(tries):
            spare = margin(rung)
            failing, passing = (failing, rung) if spare >= 0 else (rung, passing)
            if passing - failing == 1 or (passing == rung and spare < slack_db):
                break
            rung = self._rung_for(rung, slack_db / 2 - spare, failing + 1, passing - 1)
            # Estimates that keep erring on one side must not make the bracket creep.
            inset = (passing - failing) // 6 if failing >= 0 and (passing <= top or turn) else 0
            if inset:
                rung = int(np.clip(rung, failing + inset, min(passing - inset, top)))
        if passing > top and margin(top) < 0:
            return max((built for built in self.built if built <= top), key=margin)
        return min(passing, top)


def _widened(schemes: dict[LayerKey, LayerScheme], before: float | None, after: float) -> Finding:
    counts = Counter(schemes.values())
    names = [name for name, _ in schemes]
    lost = "too much" if before is None else f"{100 * before:.1f} points"
    return Finding(
        code="widened",
        severity="info",
        tensor=names[0],
        message=f"At its fastest, the model is estimated to lose {lost}. The layers that "
        f"cost most accuracy, starting with {names[0]}, were widened "
        f"({', '.join(f'{count} to {scheme}' for scheme, count in counts.items())}), "
        f"which leaves {100 * after:.1f} points.",
        remedy="The recipe's overrides list them. For 8 bits throughout, use the scheme w8a8.",
    )
