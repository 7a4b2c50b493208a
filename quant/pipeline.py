"""One quantization, from a user's files to a checked .tflite and its report."""

from __future__ import annotations

import platform
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import ai_edge_litert
import msgspec
import numpy as np
from msgspec.structs import replace

from quant import __version__
from quant.analysis.statistics import shown_histograms
from quant.api.errors import InputError
from quant.api.recipe import Recipe, Scheme
from quant.api.report import Finding, Picture, Report, Size, TargetFit
from quant.api.requests import Progress, Quantize
from quant.backends.registry import backend_for
from quant.check.shipping import check_for_target, min_runtime
from quant.evaluate.diagnosis import diagnose, on_checked_samples
from quant.evaluate.diagnosis.blame import Blame
from quant.evaluate.diagnosis.causes import equalized_channels, floors, mask_constants
from quant.evaluate.diagnosis.drift import drift
from quant.evaluate.diagnosis.economy import larger, slower
from quant.evaluate.diagnosis.remedies import Remedies
from quant.evaluate.measure import Measurement
from quant.evaluate.own_metric import OwnMetric, own_scores
from quant.evaluate.reference import Reference
from quant.evaluate.tensor_rows import Seen, fake_quant_rows, tensor_rows
from quant.evaluate.verdict import comparison
from quant.importers import load
from quant.importers.formats import identify
from quant.ir.graph import Model, Source
from quant.language.model import LanguageModel
from quant.language.recipes import language_recipe
from quant.passes.canonicalize import canonicalize
from quant.passes.canonicalize.split_outputs import split_outputs
from quant.plan.precision import check_overrides
from quant.plan.resolve import is_integer, resolve
from quant.search import search
from quant.search.attempts import Attempt, Attempts
from quant.search.climb import AIM
from quant.search.fastest import fastest_scheme
from quant.search.goals import Goals
from quant.search.lean import LeanAttempts
from quant.search.quantizer import can_improve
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
    stages = Stages(progress)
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
        recipe = fastest_scheme(model, recipe) if request.recipe.scheme == "auto" else recipe
    if recipe.goal and recipe.effort == "fast":  # a search needs what `balanced` measures
        recipe = replace(recipe, effort="balanced")
    setting = Setting(request, source, model, language, bundle, threads, stages)
    job = _Job(request, source, setting, findings, threads, stages, metric)
    report = job.run(recipe)
    for safer in _safer_recipes(recipe, model, request) if request.recipe.scheme == "auto" else ():
        if not job.has_climbed and _falls_short(report, safer):
            job.findings.append(_went_on(report, safer))
            report = job.run(safer)
    with stages("report"):
        report.metric = own_scores(metric, source.model, Path(request.output))
    report.stage_seconds = {stage: round(seconds, 4) for stage, seconds in stages.seconds.items()}
    return report


@dataclass
class _Job:
    request: Quantize
    source: Source
    setting: Setting
    findings: list[Finding]
    threads: int
    stages: Stages
    metric: OwnMetric | None
    has_climbed: bool = False  # then it has tried the wider schemes, layer by layer

    def run(self, recipe: Recipe) -> Report:
        request, stages, output = self.request, self.stages, Path(self.request.output)
        with self.setting.attempts(recipe) as attempts:
            workload = attempts.workload
            goals = Goals(recipe.goal, attempts, self.metric) if recipe.goal else None
            chosen, findings = search(attempts, recipe, request.recipe.scheme == "auto", goals)
            self.has_climbed = bool(attempts.trials) and not isinstance(attempts, LeanAttempts)
            measured = attempts.check(chosen)
            if goals and not findings:
                measured = measured.allowing(goals.tolerated)
            with stages("check"):
                fit, noted = check_for_target(
                    chosen.path,
                    chosen.quantized,
                    request.recipe,
                    attempts.inputs,
                    workload.check,
                    attempts.reference,
                )
                findings += noted
                shutil.copyfile(chosen.path, output)
            pictures = self._pictures(attempts.reference, chosen, measured)
        if chosen.trial:
            chosen.trial.chosen = True
        with stages("report"):
            findings += self.findings + self.source.findings + workload.findings
            report = self._report(attempts, chosen, measured, findings, fit)
            return replace(report, pictures=pictures)

    def _pictures(
        self, reference: Reference, chosen: Attempt, measured: Measurement
    ) -> list[Picture]:
        request = self.request
        if not (request.pictures and (request.data or request.eval_data)):
            return []
        from quant.evaluate.pictures import worst_pictures  # It loads Pillow.

        with self.stages("report"):
            return worst_pictures(
                reference, chosen.path, chosen.quantized, measured, request.recipe
            )

    def _report(
        self,
        attempts: Attempts,
        chosen: Attempt,
        measured: Measurement,
        findings: list[Finding],
        fit: TargetFit,
    ) -> Report:
        quantizer, workload, candidate = attempts.quantizer, attempts.workload, chosen.candidate
        plan, seen = candidate.plan, candidate.calibration
        extremes = seen.statistics.extremes
        findings += plan.findings + quantizer.skipped_methods(candidate)
        findings += floors(plan, seen.spans({}), seen.visible, quantizer.target)
        findings += mask_constants(extremes, seen.visible, plan.grids())
        if candidate.factors and attempts.trials:
            findings += equalized_channels(seen.profiles, candidate.factors)
        if self.request.eval_data and extremes:
            findings += drift(seen.model, extremes, attempts.inputs, self.threads)

        size = Size(source_bytes=self.source.tflite_bytes, bytes=chosen.bytes)
        findings += slower(
            self.source.model, chosen.quantized, measured.latency, self.request.recipe
        )
        findings += larger(self.source.model, chosen.quantized, size)
        compared = comparison(
            chosen.quantized,
            measured,
            workload.checked_on(measured.subsets),
            size,
            findings,
        )
        traced = measured.degraded and not (extremes or isinstance(attempts, LeanAttempts))
        ranked = seen if not traced else on_checked_samples(seen, measured)
        blame = Blame(candidate.model, plan, {}, {}, candidate.refitted)
        if attempts.trials or measured.degraded:  # worth its time, even at effort fast
            profiles = ranked.scaled_profiles(candidate.factors)
            blame = Blame(candidate.model, plan, profiles, quantizer.lattices, candidate.refitted)
        asked, has_data = self.request.recipe, self.request.data is not None
        remedies = Remedies(blame, measured, asked, candidate.recipe, has_data)
        diagnose(compared, blame, measured, remedies)
        compared.min_runtime = min_runtime(chosen.quantized, fit.target)
        spans, scaled = seen.spans({}), seen.spans(candidate.factors)
        histograms = shown_histograms(seen.model, quantizer.fit, spans)
        shown = Seen(seen.model, spans, histograms, {t: scaled[t] for t in candidate.factors})
        return Report(
            **msgspec.structs.asdict(compared),
            recipe=candidate.recipe,
            target=fit,
            tensors=tensor_rows(chosen.quantized, candidate.model, shown, self.source.model),
            fake_quants=fake_quant_rows(self.source, plan, chosen.quantized),
            trials=attempts.trials,
            stage_seconds={},
            versions={
                "fewbits": __version__,
                "ai-edge-litert": ai_edge_litert.__version__,
                "numpy": np.__version__,
                "python": platform.python_version(),
            },
        )


def _safer_recipes(recipe: Recipe, model: Model, request: Quantize) -> list[Recipe]:
    """What `auto` goes on to when it could not search, and its result falls short."""
    if recipe.goal:
        return []
    balanced = replace(recipe, effort="balanced")
    raises = recipe.effort == "fast" and request.data and can_improve(model, balanced)
    recipe = balanced if raises else recipe
    schemes: tuple[Scheme, ...] = ("weight-only", "float16") if recipe.scheme == "dynamic" else ()
    schemes = () if recipe.weights.block_size else schemes  # few bits were asked for
    wider = [replace(recipe, scheme=s) for s in schemes if backend_for(recipe).runs_scheme(s)]
    return [balanced, *wider] if raises else wider


def _falls_short(report: Report, safer: Recipe) -> bool:
    """Weight-only costs no bytes, so a doubt is enough. Poor figures on noise are worth none."""
    if safer.scheme == "weight-only":
        return any((output.loss or 0) > 100 * AIM for output in report.outputs)
    return report.degraded and report.checked_on.source != "synthetic"


def _went_on(short: Report, safer: Recipe) -> Finding:
    first = short.recipe
    raised = first.effort != safer.effort
    return Finding(
        code="effort_raised" if raised else "widened",
        severity="info",
        message=f"{first.scheme} at effort {first.effort} fell short, with {short.sqnr_db:.1f} dB. "
        f"Auto went on to {safer.effort if raised else safer.scheme}.",
        remedy="Name a scheme to prevent that." if raised else "Give data for a smaller file.",
    )
