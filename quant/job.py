"""One quantization, from a user's files to a checked .tflite and its report."""

from __future__ import annotations

import platform
from pathlib import Path

import ai_edge_litert
import msgspec
import numpy as np

from quant import __version__
from quant.check.contract import violations
from quant.check.measure import Measurement, Reference, source_does_not_run, to_stored
from quant.check.verdict import comparison
from quant.errors import FewbitsError, InputError
from quant.graph import Model
from quant.importers import load
from quant.lower import lower
from quant.parallel import available_cores
from quant.passes import clean
from quant.plan.precision import check_overrides
from quant.quantizer import Quantizer
from quant.recipe import INTEGER_SCHEMES
from quant.report import Report, Size, TargetFit
from quant.requests import Progress, Quantize
from quant.resolve import is_integer, resolve
from quant.runtime import RunError, Session, default_kernels
from quant.stages import Stages
from quant.tables import fake_quant_rows, layer_rows, tensor_rows
from quant.tflite.writer import write
from quant.workload import Workload, open_workload


def quantize(request: Quantize, progress: Progress) -> Report:
    output = Path(request.output)
    try:
        return _quantize(request, output, Stages(progress))
    except BaseException:
        output.unlink(missing_ok=True)
        raise


def _quantize(request: Quantize, output: Path, stages: Stages) -> Report:
    threads = request.threads or available_cores()
    cache_dir = Path(request.cache_dir) if request.cache_dir else None
    with stages("load"):
        source = load(Path(request.model), request.recipe, cache_dir)
        if is_integer(source.model):
            raise InputError(
                "already_quantized",
                "The model's ops are integer already. Give the float or quantization-aware model "
                "that it was made from; `fewbits compare` measures this one against that.",
            )
    with stages("clean"):
        model, findings = clean(source.model, request.recipe, request.data is not None)
        recipe = resolve(request.recipe, model, has_data=request.data is not None)
        check_overrides(model, recipe)
    with stages("load"):
        fits = any(part.scheme in INTEGER_SCHEMES for part in (recipe, *recipe.overrides))
        workload = open_workload(model, recipe, request.data, request.eval_data, 0.1 if fits else 0)

    with Reference(source.model, threads) as reference:
        try:
            quantizer = Quantizer(model, recipe, workload.fit, threads, stages)
        except RunError as error:
            raise source_does_not_run(error) from None
        with stages("lower"):
            candidate = quantizer.plain(recipe)
            quantized = lower(candidate.model, candidate.plan)
            with output.open("wb") as file:
                write(quantized, file)
        measurement = _check(output, quantized, reference, workload, stages)

    with stages("report"):
        plan, statistics = candidate.plan, quantizer.statistics
        findings += source.findings + workload.findings + plan.findings
        size = Size(source_bytes=source.tflite_bytes, bytes=output.stat().st_size)
        compared = comparison(
            quantized, measurement, workload.checked_on, size, layer_rows(plan), findings
        )
        tensors = tensor_rows(candidate.model, plan, statistics.spans, statistics.histograms)
    return Report(
        **msgspec.structs.asdict(compared),
        recipe=candidate.recipe,
        target=TargetFit(target=recipe.target, accepted=True),
        tensors=tensors,
        fake_quants=fake_quant_rows(source.trained_grids, plan),
        trials=[],
        stage_seconds={stage: round(seconds, 4) for stage, seconds in stages.seconds.items()},
        versions={
            "fewbits": __version__,
            "ai-edge-litert": ai_edge_litert.__version__,
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
    )


def _check(
    path: Path, quantized: Model, reference: Reference, workload: Workload, stages: Stages
) -> Measurement:
    """Nothing leaves that breaks the contract, or that either set of kernels refuses."""
    try:
        with stages("check"):
            if broken := violations(quantized):
                raise _not_sound(f"{broken[0].op} at {broken[0].tensor}: {broken[0].reason}.")
        with stages("compare"):
            measurement = reference.measure(path, quantized, workload.check)
        if default_kernels(quantized) == "xnnpack" and all(
            op.kind != "CUSTOM" for op in quantized.ops()
        ):
            with stages("check"):
                for entry in quantized.entries():
                    inputs = map(to_stored, workload.check[entry.key][0], entry.subgraph.inputs)
                    Session(path, "builtin", entry.index).run(list(inputs))
    except RunError as error:
        raise _not_sound(str(error)) from None
    return measurement


def _not_sound(cause: str) -> FewbitsError:
    return FewbitsError(
        "check_failed",
        f"The quantized model failed its check, so no file was written. {cause} "
        "An override with scheme float32 for that op avoids this; please report it too.",
    )
