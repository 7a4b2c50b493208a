"""The search for large models whose activations stay float: it measures only what the fit needs.

Such a file has no ranges to choose, and each pass over the samples takes long.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from quant.api.recipe import Recipe
from quant.api.report import Finding
from quant.ir.graph import Model
from quant.methods.gptq.effort import effort_of
from quant.methods.gptq.installing import float_step, install
from quant.methods.gptq.refit import Refit
from quant.methods.method import Objection, skipped
from quant.ops.roles import weights_of
from quant.plan import Plan
from quant.search.attempts import Attempt, Attempts
from quant.search.quantizer import Candidate, Quantizer, can_improve


class LeanQuantizer(Quantizer):
    """`view` gives the form of a model that takes the samples. It has the same weights."""

    measures_activations = False
    view: Callable[[Model], Model] = staticmethod(lambda model: model)
    obstacle: str | None = None  # why there is no such form

    def viewed(self, candidate: Candidate) -> Candidate:
        """The view, with each weight planned as in the model."""
        if (view := self.view(candidate.model)) is candidate.model:
            return candidate
        planned = {
            (weights.weight, op.kind): step
            for op, step in candidate.plan.steps.items()
            if (weights := weights_of(op)) and not step.precision.is_integer
        }
        steps = {
            op: planned.get((weights.weight, op.kind)) if (weights := weights_of(op)) else None
            for op in view.ops()
        }
        plan = Plan({op: step or float_step(op) for op, step in steps.items()})
        return replace(candidate, model=view, plan=plan)

    def refitted(self, draft: Candidate) -> Candidate:
        view = self.viewed(draft)
        with self.stages("improve") as progress:
            refit = Refit(view.model, view.plan, {}, effort_of(self.recipe), self.threads)
            model, plan = install(draft.model, draft.plan, refit.fits(self.fit, progress))
        return replace(draft, model=model, plan=plan, refitted=True)

    def skipped_methods(self, candidate: Candidate) -> list[Finding]:
        if not can_improve(candidate.model, candidate.recipe):
            return []
        if self.obstacle:
            remedy = "Its weights were rounded to the nearest code. Prefer 8 bits."
            return [skipped("GPTQ", Objection(self.obstacle, remedy))]
        return super().skipped_methods(self.viewed(candidate))


class LeanAttempts(Attempts):
    def drafts(self, recipe: Recipe) -> tuple[Candidate, Candidate]:
        plain = self.quantizer.plain(recipe)
        return plain, plain

    def best(self, recipe: Recipe, label: str) -> Attempt:
        """Plain rounding is tried only if the fitted file is poor."""
        plain = self.quantizer.plain(recipe)
        best = self._tried(self.quantizer.refitted(plain), label)
        if not self.measure(best, self.workload.held_out).degraded:
            return best
        rival = self._tried(plain, f"{label}, plain rounding")
        return rival if self._beats(rival, best) else best
