"""Quantizes each model of a .litertlm bundle, and writes the bundle again."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from quant.api.errors import InputError
from quant.api.recipe import RUNTIMES, Recipe
from quant.api.report import Finding, Report, Size
from quant.api.requests import Quantize
from quant.evaluate.diagnosis.findings import by_severity
from quant.importers.bundle import Bundle

Job = Callable[[Quantize, Bundle | None], Report]
_VERDICTS = ("ok", "degraded", "goal_missed")  # the later outranks


def quantize_bundle(request: Quantize, job: Job) -> Report:
    """The report is of the model that prefills and decodes. The data and the goal are its too."""
    if request.recipe.signature:
        problem = "LiteRT-LM needs all of a bundle's signatures. Leave it out."
        raise InputError("bad_recipe", f"Recipe field signature: {problem}", "signature")
    bundle = Bundle.open(Path(request.model))
    main, *others = bundle.models
    with tempfile.TemporaryDirectory() as folder:
        results = {place: Path(folder, f"result{place}.tflite") for place in bundle.models}

        def run(place: int, asked: Quantize) -> Report:
            with bundle.model_file(place) as source:
                own = replace(asked, model=str(source), output=str(results[place]), cache_dir=None)
                return job(own, bundle if place == main else None)

        findings, beside = [], []
        side = replace(request, data=None, eval_data=None, recipe=_side_recipe(request.recipe))
        for place in others:
            try:
                report = run(place, side)
            except InputError as error:
                del results[place]
                findings.append(_copied(bundle.model_type(place), error))
            else:
                beside.append(report)
                findings.append(_beside(bundle.model_type(place), report))

        goal = request.recipe.goal
        if goal and goal.max_bytes:
            rest = bundle.size_with(
                {p: path.stat().st_size for p, path in results.items() if p != main} | {main: 0}
            )
            goal = replace(goal, max_bytes=max(goal.max_bytes - rest, 1))
        report = run(main, replace(request, recipe=replace(request.recipe, goal=goal)))
        bundle.write(output := Path(request.output), results)
    report.size = Size(source_bytes=bundle.path.stat().st_size, bytes=output.stat().st_size)
    report.findings = by_severity(report.findings + findings)
    _hold_to_all(report, [report, *beside])
    return report


def _hold_to_all(report: Report, reports: list[Report]) -> None:
    """A bundle is as good as its worst model, and needs the runtime that they all run on."""
    report.degraded = any(each.degraded for each in reports)
    report.verdict = max((each.verdict for each in reports), key=_VERDICTS.index)
    needed = {each.min_runtime for each in reports}
    report.min_runtime = next((name for name in reversed(RUNTIMES) if name in needed), None)


def _side_recipe(recipe: Recipe) -> Recipe:
    """With no data, an embedder or an encoder keeps float activations."""
    scheme = "dynamic" if recipe.has_integer_ops else recipe.scheme
    return Recipe(
        scheme=scheme,
        effort=recipe.effort,
        target=recipe.target,
        runtime=recipe.runtime,
        weights=recipe.weights,
    )


def _beside(name: str, report: Report) -> Finding:
    return Finding(
        code="bundled_model",
        severity="warning" if report.verdict == "ok" else "error",
        message=f"The bundle's {name} was quantized too, and run only on noise: "
        f"{report.sqnr_db:.1f} dB, {report.size.bytes:,} bytes.",
        remedy="Try the bundle in LiteRT-LM.",
    )


def _copied(name: str, error: InputError) -> Finding:
    return Finding(
        code="bundled_model",
        severity="warning",
        message=f"The bundle's {name} was copied as it is. {error.message}",
        remedy="It keeps its size.",
    )
