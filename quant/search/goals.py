"""Holds files to a recipe's goal."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from quant.api.errors import InputError
from quant.api.recipe import Goal
from quant.api.report import Finding
from quant.evaluate.measure import MAX_LOSS, Measurement, decibels
from quant.evaluate.metrics.values import VALUES_COST
from quant.evaluate.own_metric import OwnMetric, float_score
from quant.ir.graph import Model
from quant.search.attempts import Attempt, Attempts

_GOAL_SAMPLES = 512
_OVERFIT_DB = 1.0  # most of those samples took part in the fit
_ROUNDING = 0.002  # of a share, so that a goal of no change at all has a finite margin
_SCORED_DB = 4.0  # a drop on a few samples says little of how far off a file is


class Goals:
    """`metric` is the caller's own score of a file. It is slow, so each file is scored once."""

    def __init__(self, goal: Goal, attempts: Attempts, metric: OwnMetric | None, source: Model):
        self.goal = goal
        self.attempts = attempts
        self.metric = metric
        self.source = source
        self.calls = attempts.workload.with_fit_samples(_GOAL_SAMPLES)
        self.source_score: float | None = None

    @property
    def asks_quality(self) -> bool:
        goal = self.goal
        return (goal.min_sqnr_db, goal.min_agreement, goal.max_accuracy_drop) != (None,) * 3

    @property
    def tolerated(self) -> float:
        """The loss beyond which a file is degraded. A looser goal is the user's own line."""
        goal, losses = self.goal, []
        if goal.min_sqnr_db is not None:
            losses.append(2 * VALUES_COST * 10 ** (-goal.min_sqnr_db / 10))
        if goal.min_agreement is not None:
            losses.append(1 - goal.min_agreement)
        if goal.max_accuracy_drop is not None:
            losses.append(1.0 if self.metric else goal.max_accuracy_drop)
        return max(min(losses, default=0.0), MAX_LOSS)

    def soundness(self, attempt: Attempt) -> float:
        """By how many decibels a file is short of being degraded."""
        return decibels(self.tolerated, self.attempts.check(attempt).loss)

    def margin(self, attempt: Attempt) -> float:
        """By about how many decibels a file passes the goal's quality."""
        return min((margin for margin, _ in self._margins(attempt)), default=0.0)

    def missed(self, attempt: Attempt) -> list[Finding]:
        reasons = [reason for margin, reason in self._margins(attempt) if margin < 0]
        if attempt.bytes > (self.goal.max_bytes or attempt.bytes):
            reasons.insert(0, f"has {attempt.bytes:,} bytes")
        return [_goal_missed(reasons)] if reasons else []

    def _margins(self, attempt: Attempt) -> Iterator[tuple[float, str]]:
        """A fitted file must also pass on its calibration data, with a margin for chance."""
        if not self.asks_quality:
            return
        goal, cautious = self.goal, attempt.trial is not None
        many = self.attempts.measure(attempt, self.calls) if cautious else None
        checked = self.attempts.check(attempt)
        if goal.min_sqnr_db is not None:
            sqnr_db = min(checked.sqnr_db, many.assured_db - _OVERFIT_DB if many else np.inf)
            yield sqnr_db - goal.min_sqnr_db, f"is sure only of {sqnr_db:.1f} dB"
        if goal.min_agreement is not None:
            if checked.agreement is None:
                problem = "no output makes a decision. Use min_sqnr_db, or name its kind in judge."
                raise _unusable("min_agreement", problem)
            assured = many.assured_agreement if many else None
            agreement = min(checked.agreement, 1.0 if assured is None else assured)
            # Disagreements fall in step with the error's amplitude.
            spare = decibels(1 + _ROUNDING - goal.min_agreement, 1 + _ROUNDING - agreement)
            yield 2 * spare, f"is sure only of an agreement of {agreement:.3f}"
        if goal.max_accuracy_drop is not None:
            drop = self._drop(attempt, [checked, many or checked])
            spare = decibels(goal.max_accuracy_drop + _ROUNDING, max(drop, 0) + _ROUNDING)
            reason = f"has {'a' if self.metric else 'an estimated'} drop of {drop:.4g}"
            yield float(np.clip(spare, -_SCORED_DB, _SCORED_DB)), reason

    def _drop(self, attempt: Attempt, measurements: list[Measurement]) -> float:
        if self.metric:
            if self.source_score is None:
                self.source_score = float_score(self.metric, self.source)
            if attempt.score is None:
                attempt.score = self.metric(attempt.path)
            return self.source_score - attempt.score
        drops = [m.accuracy_drop for m in measurements if m.accuracy_drop is not None]
        if not drops:
            problem = (
                "the data has no labels for a class output. Add them as `labels`, "
                "pass the library a `metric`, or use min_agreement."
            )
            raise _unusable("max_accuracy_drop", problem)
        # Labels on a few hundred samples may well miss a point, which the estimate does not.
        return max(*drops, measurements[-1].loss - _ROUNDING)


def _unusable(field: str, problem: str) -> InputError:
    return InputError("bad_recipe", f"Recipe field goal.{field}: {problem}", f"goal.{field}")


def _goal_missed(reasons: list[str]) -> Finding:
    return Finding(
        code="goal_missed",
        severity="error",
        message=f"The goal is out of reach, or too few samples show it: the nearest file "
        f"{' and '.join(reasons)}.",
        remedy="Relax the goal, or give more samples.",
    )
