"""Makes the best file for a recipe, by running its candidates on samples kept out of the fit."""

from __future__ import annotations

import filecmp
from collections import deque
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from quant.api.recipe import Effort, Recipe
from quant.api.report import Trial
from quant.backends.litert.runtime import RunError, scratch_file
from quant.check.soundness import check_contract, not_sound
from quant.data.workload import Calls, Workload
from quant.evaluate.measure import MAX_LOSS, Measurement, decibels
from quant.evaluate.reference import Reference, Runs
from quant.evaluate.survey import judged_samples
from quant.evaluate.verdict import points
from quant.ir.graph import Model
from quant.plan.lower import lower
from quant.search.quantizer import Candidate, Quantizer

# Few samples cannot tell close candidates apart, and then the fuller method is the better bet.
_CLEAR_LOSS_DB = 1.0
_CLEAR_MAJORITY = 0.5


@dataclass
class Attempt:
    """A candidate, written to a file."""

    candidate: Candidate
    quantized: Model
    path: Path
    bytes: int
    runs: Runs = field(default_factory=Runs)
    measurements: dict[Hashable, Measurement] = field(default_factory=dict)
    trial: Trial | None = None
    score: float | None = None  # by the caller's own metric


class Attempts(ExitStack):
    """Keeps the files of one job's attempts, and the list of those that were tried."""

    def __init__(self, quantizer: Quantizer, reference: Reference, workload: Workload) -> None:
        super().__init__()
        self.quantizer = quantizer
        self.reference = reference
        self.workload = workload
        self.inputs = workload.check  # what each of the file's signatures takes
        self.trials: list[Trial] = []
        self.tried: deque[Attempt] = deque(maxlen=2)
        self.last_drafts: tuple[Candidate, Candidate] | None = None
        further: Effort = "balanced" if quantizer.recipe.effort == "fast" else "max"
        self.more_samples = judged_samples(quantizer.model, workload, further)

    def write(self, candidate: Candidate) -> Attempt:
        with self.quantizer.stages("lower"):
            quantized = lower(candidate.model, candidate.plan)
            check_contract(quantized)
            path = self.enter_context(scratch_file(quantized))
        return Attempt(candidate, quantized, path, path.stat().st_size)

    def measure(self, attempt: Attempt, calls: Calls) -> Measurement:
        key = tuple((name, subset.samples, *subset.indices) for name, subset in calls.items())
        if key not in attempt.measurements:
            with self.quantizer.stages("compare"):
                try:
                    attempt.measurements[key] = self.reference.measure(
                        attempt.path, attempt.quantized, calls, attempt.runs
                    )
                except RunError as error:
                    raise not_sound(str(error)) from None
        return attempt.measurements[key]

    def judge(self, attempt: Attempt, limit: float = MAX_LOSS) -> Measurement:
        """On the calibration data: on more of it, if the first samples leave the limit open."""
        measured = self.measure(attempt, self.workload.judged)
        return self.measure(attempt, self.more_samples) if measured.leaves_open(limit) else measured

    def check(self, attempt: Attempt) -> Measurement:
        """What the report is to say."""
        if self.workload.evaluation:
            return self.measure(attempt, self.workload.check)
        self.judge(attempt)
        return max(attempt.measurements.values(), key=lambda m: m.sample_count)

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
            best = rival if self._beats(rival, best) else best
        return best

    def _beats(self, rival: Attempt, best: Attempt) -> bool:
        """A rival that really is better also wins on samples that the other was fitted to."""
        ours, theirs = (self.measure(one, self.workload.held_out) for one in (best, rival))
        judged = self.measure(best, self.workload.judged)
        # The held-out samples may just have missed what ruins the other.
        lucky = judged.degraded and judged.loss > 2 * max(ours.loss, theirs.loss)
        if not (lucky or _clearly_better(theirs, ours)):
            return False
        return _clearly_better(self.measure(rival, self.workload.judged), judged)

    def _tried(self, candidate: Candidate, label: str) -> Attempt:
        attempt = self.write(candidate)
        # Where a method has nothing to act on, two candidates are one file, and it is run once.
        for other in self.tried:
            if filecmp.cmp(other.path, attempt.path, shallow=False):
                attempt.runs, attempt.measurements = other.runs, other.measurements
        self.tried.append(attempt)
        measured = self.measure(attempt, self.workload.held_out)
        attempt.trial = Trial(
            label=label,
            bytes=attempt.bytes,
            sqnr_db=round(measured.sqnr_db, 2),
            agreement=measured.agreement,
            loss=points(measured.loss),
        )
        self.trials.append(attempt.trial)
        return attempt


def _clearly_better(rival: Measurement, best: Measurement) -> bool:
    """Whether the rival has less of the worst loss, and not by the luck of a few samples."""
    pairs = zip(rival.figures, best.figures, strict=True)
    new, old = max(pairs, key=lambda pair: pair[1].loss, default=(None, None))
    if new is None or old is None:
        return False
    gain = decibels(best.loss + 1e-12, rival.loss + 1e-12)
    wins = (new.errors < old.errors)[new.errors != old.errors]
    # One standard error more than a majority, so that a handful of samples must all agree.
    needed = min(_CLEAR_MAJORITY + 0.5 / np.sqrt(max(len(wins), 1)), 1)
    saves = gain > 3 * _CLEAR_LOSS_DB and best.loss > MAX_LOSS / 3
    return bool(saves or (gain > _CLEAR_LOSS_DB and len(wins) and wins.mean() >= needed))
