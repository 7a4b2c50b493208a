"""Looks at models that other tools made: what is in one, and how close it is to its source."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from quant.analysis.calibration import Calibration
from quant.analysis.statistics import Statistics
from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.api.report import Comparison, Finding, ModelSummary, Size, TargetFit
from quant.api.requests import Compare, InspectModel, Progress
from quant.backends.backend import Backend
from quant.backends.litert.custom_ops import does_not_run, missing_kernels
from quant.backends.litert.reader import read_file
from quant.backends.litert.runtime import RunError
from quant.backends.registry import BACKENDS
from quant.check.contract import violations
from quant.check.shipping import min_runtime
from quant.data.ports import language_of
from quant.data.workload import Workload, open_workload
from quant.evaluate.diagnosis import diagnose, on_checked_samples
from quant.evaluate.diagnosis.blame import Blame
from quant.evaluate.diagnosis.causes import floors, mask_constants
from quant.evaluate.diagnosis.foreign import as_planned, saturated_biases
from quant.evaluate.measure import Measurement
from quant.evaluate.own_metric import OwnMetric, own_scores
from quant.evaluate.reference import Reference
from quant.evaluate.survey import survey
from quant.evaluate.verdict import comparison, ports
from quant.importers import load
from quant.importers.formats import identify
from quant.importers.tflite import open_bundle
from quant.ir.graph import Model, Source
from quant.ir.inputs import DEFAULT_SIGNATURE
from quant.language.model import LanguageModel
from quant.language.reference import reference_for
from quant.language.workload import WorkloadMaker
from quant.methods.clip.ranges import input_lattices
from quant.passes.canonicalize import canonicalize
from quant.passes.canonicalize.input_shapes import sized_like
from quant.passes.canonicalize.specialize import specialized
from quant.passes.canonicalize.split_outputs import split_outputs
from quant.passes.layout.ends import has_turned_images
from quant.plan.resolve import is_integer
from quant.system import archives
from quant.system.parallel import available_cores
from quant.system.stages import Stages


def inspect_model(request: InspectModel) -> ModelSummary:
    path = Path(request.model)
    if identify(path, thorough=True) == "onnx":
        return _inspect_onnx(path, request.target)
    source = load(path, Recipe(), Path(request.cache_dir) if request.cache_dir else None)
    model = read_file(path) if source.format == "tflite" else source.model
    inputs, outputs = ports(model)
    weights = {
        t.weight: t.size
        for t in model.tensors()
        if t.is_constant and _is_real(t.dtype, bool(t.grid))
    }
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    file = path if source.format == "tflite" else None
    fit, noted = (
        _target_fit(file, model, BACKENDS[request.target]) if request.target else (None, [])
    )
    return ModelSummary(
        format=source.format,
        bytes=sum(file.stat().st_size for file in files),
        inputs=inputs,
        outputs=outputs,
        signatures=[signature.key for signature in model.signatures if signature.key],
        ops=dict(Counter(op.label for op in model.ops()).most_common()),
        parameters=sum(weights.values()),
        fake_quants=len(source.trained_grids),
        quantized=any(tensor.grid for tensor in model.tensors()),
        findings=source.findings + _broken_contract(model) + noted,
        target=fit,
        min_runtime=min_runtime(model) if file else None,
    )


def _inspect_onnx(path: Path, target: str | None) -> ModelSummary:
    """In the file's own terms. What keeps it from being imported, a recipe may yet mend."""
    from quant.importers.onnx import files, pipeline, summary

    file = files.open_model(path)
    inputs, outputs = ports(summary.declared_ends(file))
    ops = summary.op_counts(file)
    described = ModelSummary(
        format="onnx",
        bytes=path.stat().st_size if archives.kind(path) else file.stored_bytes,
        inputs=inputs,
        outputs=outputs,
        signatures=[DEFAULT_SIGNATURE],
        ops=dict(ops.most_common()),
        parameters=summary.parameter_count(file),
        fake_quants=ops["DequantizeLinear"],
        quantized=False,
        findings=[],
        target=None,
    )
    try:
        source = pipeline.import_file(file, Recipe())
    except InputError as error:
        if target:
            raise
        described.findings = [summary.not_imported(error)]
        return described
    described.fake_quants, described.findings = len(source.trained_grids), source.findings
    if target:
        described.target, noted = _target_fit(None, source.model, BACKENDS[target])
        described.findings += noted
    return described


def _target_fit(
    file: Path | None, model: Model, target: Backend
) -> tuple[TargetFit, list[Finding]]:
    if not target.is_device:
        refusals = violations(model) + (missing_kernels(file, model) if file else [])
        return TargetFit(target=target.name, accepted=not refusals, refusals=refusals), []
    from quant.check.devices import judge_unseen

    judgement = judge_unseen(file, model, target)
    return judgement.fit, judgement.findings


def _is_real(dtype: str, quantized: bool) -> bool:
    return quantized or "float" in dtype


def _broken_contract(model: Model) -> list[Finding]:
    return [
        Finding(
            code="broken_contract",
            severity="error",
            tensor=refusal.tensor,
            message=f"{refusal.op} at {refusal.tensor} may fail or be wrong: {refusal.reason}.",
            remedy=refusal.remedy,
        )
        for refusal in violations(model)
    ]


def compare(request: Compare, progress: Progress, metric: OwnMetric | None = None) -> Comparison:
    path = Path(request.quantized)
    if identify(path) != "litertlm":
        return _compare(request, path, progress, metric)
    with open_bundle(path).model_file() as model:
        compared = _compare(request, model, progress, metric)
    compared.size = Size(source_bytes=compared.size.source_bytes, bytes=path.stat().st_size)
    return compared


def _compare(
    request: Compare, path: Path, progress: Progress, metric: OwnMetric | None
) -> Comparison:
    stages, threads = Stages(progress), request.threads or available_cores()
    with stages("load"):
        if identify(path) != "tflite":
            raise InputError("bad_model", "The second model must be a .tflite or .litertlm file.")
        quantized = read_file(path)
        source, recipe = _source_like(Path(request.model), request.recipe, quantized)
        if is_integer(source.model):
            raise InputError("bad_model", "The first model is integer. Give the float model first.")
        if len(ports(quantized)[1]) > len(ports(source.model)[1]):
            source = split_outputs(source, canonicalize(source.model, recipe)[0])[0]
        sized = specialized(source.model, sized_like(source.model, quantized), max_steps=0)
        _check_same_ends(sized, quantized)
        language, rows = LanguageModel.of(source.model), None
        if language and language_of(quantized):
            bundle = open_bundle(Path(request.model)) if source.format == "litertlm" else None
            maker = WorkloadMaker(language, replace(recipe, effort="fast"), bundle, threads, stages)
            rows = maker.workload(None, request.data)
        workload = rows or open_workload(sized, recipe, None, request.data, 0)
    driven = language if language and rows and language.ends.has_cache else None
    with stages("compare"), reference_for(source, driven, threads) as reference:
        if not driven:
            workload = survey(reference, sized, workload, request.recipe)
        try:
            measurement = reference.measure(path, quantized, workload.check)
        except RunError as error:
            raise does_not_run(error, "quantized") from None
    size = Size(source_bytes=source.tflite_bytes, bytes=path.stat().st_size)
    with stages("report"):
        compared = _diagnosed(quantized, measurement, reference, workload, size, traced=not rows)
        compared.metric = own_scores(metric, source.model, path)
    return compared


def _diagnosed(
    quantized: Model,
    measured: Measurement,
    reference: Reference,
    workload: Workload,
    size: Size,
    traced: bool,
) -> Comparison:
    model, plan = as_planned(quantized)
    directions = reference.directions_for(quantized) if traced else {}
    unmeasured = Calibration(model, Recipe(), {}, directions, reference.threads, Statistics(), {})
    seen = on_checked_samples(unmeasured, measured) if traced else unmeasured
    findings = _broken_contract(quantized) + saturated_biases(quantized)
    findings += mask_constants(seen.statistics.extremes, seen.visible, plan.grids())
    findings += floors(plan, seen.spans({}), seen.visible, None)
    compared = comparison(quantized, measured, workload.checked_on(workload.check), size, findings)
    lattices = input_lattices(model, seen.samples)
    diagnose(compared, Blame(model, plan, seen.profiles, lattices, refitted=False), measured, None)
    return compared


def _source_like(path: Path, recipe: Recipe, quantized: Model) -> tuple[Source, Recipe]:
    """The source with the quantized file's sizes and layout, and the recipe that gives those."""
    if identify(path, thorough=True) == "onnx":
        from quant.importers.onnx.pipeline import recipe_like

        recipe = recipe_like(path, recipe, quantized)
    source = load(path, recipe)
    if recipe.layout == "source" and has_turned_images(source.model, quantized):
        recipe = replace(recipe, layout="channels-last")
        source = load(path, recipe)
    return source, recipe


def _check_same_ends(source: Model, quantized: Model) -> None:
    def sizes(model: Model) -> list[list[list[int]]]:
        ends = [(entry.subgraph.inputs, entry.subgraph.outputs) for entry in model.entries()]
        return [[sorted(t.size for t in tensors) for tensors in pair] for pair in ends]

    def shapes(model: Model) -> str:
        inputs, outputs = ports(model)
        return f"{[port.shape for port in inputs]} and gives {[port.shape for port in outputs]}"

    if sizes(source) != sizes(quantized):
        raise InputError(
            "models_differ",
            f"The float model takes {shapes(source)}, but the quantized one takes "
            f"{shapes(quantized)}. Give two forms of the same model.",
        )
