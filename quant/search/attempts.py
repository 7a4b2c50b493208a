"""Makes the best file for a recipe, by running its candidates on samples kept out of the fit."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from quant.api.recipe import Recipe
from quant.api.report import Trial
from quant.backends.litert.runtime import RunError, scratch_file
from quant.check.soundness import check_contract, not_sound
from quant.data.workload import Calls, Workload
from quant.evaluate.measure import Measurement, Reference
from quant.ir.graph import Model
from quant.plan.lower import lower
from quant.search.quantizer import Candidate, Quantizer

# Few samples cannot tell close candidates apart, and then the fuller method is the better bet.
_CLEAR_LOSS_DB = 1.0
_CLEAR_MAJORITY = 0.5
_MANY_SAMPLES = 64


@dataclass
class Attempt:
    """A candidate, written to a file."""

    candidate: Candidate
    quantized: Model
    path: Path
    bytes: int
    measurements: dict[int, Measurement] = field(default_factory=dict)
    trial: Trial | None = None


class Attempts(ExitStack):
    """Keeps the files of one job's attempts, and the list of those that were tried."""

    def __init__(self, quantizer: Quantizer, reference: Reference, workload: Workload) -> None:
        super().__init__()
        self.quantizer = quantizer
        self.reference = reference
        self.workload = workload
        self.trials: list[Trial] = []
        self.last_drafts: tuple[Candidate, Candidate] | None = None
        self.many_samples = workload.with_fit_samples(_MANY_SAMPLES)

    def write(self, candidate: Candidate) -> Attempt:
        with self.quantizer.stages("lower"):
            quantized = lower(candidate.model, candidate.plan)
            check_contract(quantized)
            path = self.enter_context(scratch_file(quantized))
        return Attempt(candidate, quantized, path, path.stat().st_size)

    def measure(self, attempt: Attempt, calls: Calls) -> Measurement:
        if id(calls) not in attempt.measurements:
            with self.quantizer.stages("compare"):
                try:
                    measured = self.reference.measure(attempt.path, attempt.quantized, calls)
                except RunError as error:
                    raise not_sound(str(error)) from None
            attempt.measurements[id(calls)] = measured
        return attempt.measurements[id(calls)]

    def drafts(self, recipe: Recipe) -> tuple[Candidate, Candidate]:
        """The plain and the balanced candidate. The last pair is kept, since both get reused."""
        if self.last_drafts is None or self.last_drafts[0].recipe != recipe:
            plain = self.quantizer.plain(recipe)
            self.last_drafts = plain, self.quantizer.balanced(plain)
        return self.last_drafts

    def best(self, recipe: Recipe, label: str) -> Attempt:
        """It depends only on the recipe and the data, so a report's recipe reproduces its file."""
        quantizer, (plain, draft) = self.quantizer, self.drafts(recipe)
        best = self._tried(quantizer.refitted(draft), label)
        rivals = [(draft, "not refitted"), (plain, "plain rounding")]
        if recipe.effort == "max":
            unequalized = quantizer.refitted(quantizer.balanced(plain, equalized=False))
            rivals.append((unequalized, "not equalized"))
        for candidate, name in rivals:
            rival = self._tried(candidate, f"{label}, {name}")
            # A rival that really is better also wins on samples that the other was fitted to.
            if all(
                _clearly_better(self.measure(rival, calls), self.measure(best, calls))
                for calls in (self.workload.held_out, self.many_samples)
            ):
                best = rival
        return best

    def _tried(self, candidate: Candidate, label: str) -> Attempt:
        attempt = self.write(candidate)
        measured = self.measure(attempt, self.workload.held_out)
        sqnr_db = round(measured.sqnr_db, 2)
        attempt.trial = Trial(
            label=label, bytes=attempt.bytes, sqnr_db=sqnr_db, agreement=measured.agreement
        )
        self.trials.append(attempt.trial)
        return attempt


def _clearly_better(rival: Measurement, best: Measurement) -> bool:
    """Whether the rival saves an output from a loss, and costs no other output as much."""
    gains, saves = [], False
    for new, old in zip(rival.outputs, best.outputs, strict=True):
        gains.append(new.sqnr_db - old.sqnr_db)
        differs = new.noise != old.noise
        wins = (new.noise < old.noise)[differs]
        # One standard error more than a majority, so that a handful of samples must all agree.
        needed = min(_CLEAR_MAJORITY + 0.5 / np.sqrt(max(len(wins), 1)), 1)
        saves |= gains[-1] > _CLEAR_LOSS_DB and wins.mean() >= needed
        saves |= gains[-1] > 6 * _CLEAR_LOSS_DB and old.sqnr_db < 20
    return bool(saves and max(gains) + min(gains) > 0)
