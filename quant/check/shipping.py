"""What stands between a sound file and its use: an old runtime, or a loader of its metadata."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from quant.api.errors import InputError
from quant.api.recipe import DEFAULT_RUNTIME, Recipe
from quant.api.report import Finding, TargetFit
from quant.backends.gpu import GPU
from quant.backends.litert.releases import is_later, oldest_runtime
from quant.backends.registry import BACKENDS
from quant.check.soundness import check_builtin_kernels
from quant.data.metadata import stated_preprocess
from quant.data.workload import Calls
from quant.evaluate.reference import Reference
from quant.ir.graph import Model, Tensor

_PIXELS = np.arange(256.0)


def check_for_target(
    path: Path, quantized: Model, asked: Recipe, calls: Calls, judged: Calls, reference: Reference
) -> tuple[TargetFit, list[Finding]]:
    """Raises InputError for a file that does not fit. `asked` is the recipe as the user gave it.

    `calls` are the signatures' own inputs, and `judged` the samples that the reference takes.
    """
    backend = BACKENDS[asked.target]
    fit, findings = TargetFit(target=backend.name, accepted=True), list[Finding]()
    if backend.has_releases:
        findings += runtime_findings(quantized, asked)
        findings += metadata_findings(reference.model, quantized)
    check_builtin_kernels(path, quantized, calls)
    if backend.is_device:
        from quant.check import admit, gpu_run  # which jobs for the CPU need not load

        fit, noted = admit.admit(path, quantized, asked, calls)
        findings += noted
        if backend is GPU and fit.tool and fit.accepted:
            findings += gpu_run.judge_outputs(fit, path, quantized, judged, reference)
    return fit, findings


def min_runtime(model: Model, target: str = "litert") -> str | None:
    return oldest_runtime(model)[0] if BACKENDS[target].has_releases else None


def runtime_findings(quantized: Model, asked: Recipe) -> list[Finding]:
    """Refuses a file that the runtime which the user named would not run."""
    needed, op = oldest_runtime(quantized)
    if op is None or not is_later(needed, asked.runtime or DEFAULT_RUNTIME):
        return []
    name, label = op.layer
    cause = f"{label} at {name} needs the runtime {needed}"
    if asked.runtime:
        raise InputError(
            "runtime_too_old",
            f"{cause}, and has no form that {asked.runtime} runs. "
            f"Set runtime to {needed}, or export the model without that op.",
            "runtime",
        )
    return [
        Finding(
            code="runtime_raised",
            severity="info",
            tensor=name,
            message=f"{cause}, so older ones do not run the file.",
            remedy=f"Name your runtime in the recipe, such as {DEFAULT_RUNTIME}, for older forms.",
        )
    ]


def metadata_findings(source: Model, quantized: Model) -> list[Finding]:
    """MediaPipe Tasks reads the metadata as that of the source's ends."""
    if "TFLITE_METADATA" not in quantized.metadata:
        return []
    causes = list(_changed_ends(source, quantized))
    if not causes:
        return []
    return [
        Finding(
            code="metadata_unusable",
            severity="warning",
            tensor=causes[0][0].name,
            message="The file has TFLite metadata, but MediaPipe Tasks cannot use it with these "
            f"ends: {'; '.join(cause for _, cause in causes[:2])}.",
            remedy="For MediaPipe Tasks, keep the inputs and outputs float32.",
            recipe_change={"io": "float32"},
        )
    ]


def _changed_ends(source: Model, quantized: Model) -> Iterator[tuple[Tensor, str]]:
    entry = quantized.entries()[0]
    for place, tensor in enumerate(entry.subgraph.inputs):
        if tensor.grid and tensor.dtype != "uint8":
            yield tensor, f"it takes no {tensor.dtype} input"
        elif tensor.grid and not _takes_pixels(source, place, tensor):
            yield tensor, "it feeds a uint8 input raw pixels, which this one's scale does not suit"
    for tensor in entry.subgraph.outputs:
        if tensor.grid:
            yield tensor, "only classifiers and embedders take integer outputs, and only as uint8"


def _takes_pixels(source: Model, place: int, tensor: Tensor) -> bool:
    """Whether each code means what the metadata's normalization makes of that pixel value."""
    stated = stated_preprocess(source, source.entries()[0], place)
    if stated is None or tensor.grid is None:
        return False
    wanted = (_PIXELS[:, None] - np.array(stated.mean)) / np.array(stated.std)
    return bool(np.abs(wanted - tensor.grid.decode(_PIXELS)[:, None]).max() <= tensor.grid.step)
