"""One quantization, from a user's files to a checked .tflite and its report."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.api.report import Finding, Picture, Report
from quant.api.requests import Progress, Quantize
from quant.check.shipping import check_for_target
from quant.evaluate.measure import Measurement
from quant.evaluate.own_metric import OwnMetric, own_scores
from quant.evaluate.reference import Reference
from quant.importers import load
from quant.importers.formats import identify
from quant.language.model import LanguageModel
from quant.language.recipes import language_recipe
from quant.passes.canonicalize import canonicalize
from quant.passes.canonicalize.split_outputs import split_outputs
from quant.plan.precision import check_overrides
from quant.plan.resolve import is_integer, resolve
from quant.reporting import Outcome
from quant.search import search
from quant.search.attempts import Attempt
from quant.search.fastest import fastest_scheme
from quant.search.goals import Goals
from quant.search.safer import falls_short, safer_recipes, went_on
from quant.search.setting import Setting
from quant.system.parallel import available_cores
from quant.system.stages import Stages

if TYPE_CHECKING:
    from quant.importers.bundle import Bundle


def quantize(request: Quantize, progress: Progress, metric: OwnMetric | None = None) -> Report:
    if identify(Path(request.model)) == "litertlm":
        from quant.language.bundles import quantize_bundle  # Its library is slow to load.

        return quantize_bundle(request, partial(_quantize, progress=progress, metric=metric))
    return _quantize(request, None, progress, metric)


def _quantize(
    request: Quantize,
    bundle: Bundle | None,
    progress: Progress,
    metric: OwnMetric | None,
) -> Report:
    stages, is_auto = Stages(progress), request.recipe.scheme == "auto"
    threads = request.threads or available_cores()
    cache_dir = Path(request.cache_dir) if request.cache_dir else None
    with stages("load"):
        sizing = request.data or request.eval_data
        source = load(
            Path(request.model), request.recipe, cache_dir, Path(sizing) if sizing else None
        )
        if is_integer(source.model):
            raise InputError(
                "already_quantized",
                "The model's ops are integer already. Give the float or quantization-aware model "
                "that it was made from; `fewbits compare` measures this one against that.",
            )
    with stages("clean"):
        language = LanguageModel.of(source.model)
        recipe = language_recipe(request.recipe, source.model) if language else request.recipe
        model, findings = canonicalize(source.model, recipe, request.data is not None)
        if request.recipe.split_outputs:
            source, model = split_outputs(source, model)
        recipe = resolve(
            recipe, model, has_data=request.data is not None or bool(language and recipe.goal)
        )
        check_overrides(model, recipe)
        recipe = fastest_scheme(model, recipe) if is_auto else recipe
    if recipe.goal and recipe.effort == "fast":  # a search needs what `balanced` measures
        recipe = replace(recipe, effort="balanced")
    setting = Setting(request, source, model, language, bundle, threads, stages)
    safer = safer_recipes(recipe, model, request.data is not None) if is_auto else []
    job = _Job(setting, findings, metric, iter(safer))
    report = job.run(recipe)
    while isinstance(report, Recipe):
        report = job.run(report)
    with stages("report"):
        report.metric = own_scores(metric, source.model, Path(request.output))
    report.stage_seconds = {stage: round(seconds, 4) for stage, seconds in stages.seconds.items()}
    return report


@dataclass
class _Job:
    """`safer` has the recipes that are left to go on to."""

    setting: Setting
    findings: list[Finding]
    metric: OwnMetric | None
    safer: Iterator[Recipe]

    def run(self, recipe: Recipe) -> Report | Recipe:
        """Writes the recipe's file and reports on it, or else gives the recipe to try instead."""
        request, source, stages = self.setting.request, self.setting.source, self.setting.stages
        with self.setting.attempts(recipe) as attempts:
            workload, reference = attempts.workload, attempts.reference
            goals = Goals(recipe.goal, attempts, self.metric, source.model) if recipe.goal else None
            chosen, findings = search(attempts, recipe, request.recipe.scheme == "auto", goals)
            measured = attempts.check(chosen)
            if goals and not findings:
                measured = measured.allowing(goals.tolerated)
            # Such a search has already tried the wider schemes, layer by layer.
            has_climbed = bool(attempts.trials) and attempts.quantizer.measures_activations
            for safer in () if has_climbed else self.safer:
                if falls_short(measured, safer):
                    self.findings.append(went_on(recipe, measured, safer, request.data is not None))
                    return safer
            with stages("check"):
                fit, noted = check_for_target(
                    chosen.path,
                    chosen.quantized,
                    request.recipe,
                    attempts.inputs,
                    workload.check,
                    reference,
                )
                shutil.copyfile(chosen.path, request.output)
            pictures = self._pictures(reference, chosen, measured)
        if chosen.trial:
            chosen.trial.chosen = True
        with stages("report"):
            findings += noted + self.findings + source.findings + workload.findings
            outcome = Outcome(request, source, attempts, chosen, measured)
            return outcome.report(findings, fit, pictures)

    def _pictures(
        self, reference: Reference, chosen: Attempt, measured: Measurement
    ) -> list[Picture]:
        request = self.setting.request
        if not (request.pictures and (request.data or request.eval_data)):
            return []
        from quant.evaluate.pictures import worst_pictures  # It loads Pillow.

        with self.setting.stages("report"):
            return worst_pictures(
                reference, chosen.path, chosen.quantized, measured, request.recipe
            )
