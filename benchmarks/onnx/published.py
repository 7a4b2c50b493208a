"""Quantizes the published models: `python -m benchmarks.onnx.published FOLDER [NAME...]`.

FOLDER keeps the sources, as the audit's does, and each model's samples, result and report.
"""

from __future__ import annotations

import argparse
import pickle
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

import fewbits
from benchmarks.audit.program import Program
from benchmarks.onnx.catalogue import MODELS, Original
from quant.api.recipe import Recipe
from quant.backends.litert.runtime import running
from quant.importers import load

COMPARED_SAMPLES = 3
COLUMNS = (
    "model | kind | exporter | import dB | transposes | verdict | measure | float | lost | size"
)


def prepared(work: Path, name: str) -> Path:
    """The model's folder, with model.onnx, calibration.npz and onnxruntime's answers."""
    folder, entry, sources = work / "models" / name, MODELS[name], work / "sources"
    if not (folder / "fresh.pickle").exists():
        folder.mkdir(parents=True, exist_ok=True)
        sources.mkdir(exist_ok=True)
        content = entry.source.read(sources, entry.path)
        (folder / "model.onnx").write_bytes(content)
        original, samples = Original(content), entry.samples(sources)
        rows = [original.feeds(row) for row in zip(*samples.calibration, strict=True)]
        arrays: dict[str, Any] = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
        np.savez(folder / "calibration.npz", **arrays)
        fresh = replace(samples, calibration=[]), entry.task.answers(original, samples)
        (folder / "fresh.pickle").write_bytes(pickle.dumps(fresh))
    return folder


def import_quality(folder: Path) -> tuple[float, int]:
    """The float graph's SQNR against onnxruntime on its worst output, and its transposes."""
    source = load(folder / "model.onnx", Recipe(), data=folder / "calibration.npz")
    assert source.original
    with np.load(folder / "calibration.npz") as arrays, running(source.model, 0) as runner:
        every = list(zip(*arrays.values(), strict=True))
        rows = [[np.asarray(v) for v in row] for row in every[:: len(every) // COMPARED_SAMPLES]]
        found, wanted = ([run(row) for row in rows] for run in (runner.run, source.original))
    ratios = []
    for ours, theirs in zip(zip(*found, strict=True), zip(*wanted, strict=True), strict=True):
        noise = np.square(np.subtract(ours, theirs, dtype=float)).sum()
        ratios.append(np.square(theirs, dtype=float).sum() / max(noise, 1e-30))
    return 10 * np.log10(min(ratios)), sum(op.kind == "TRANSPOSE" for op in source.model.ops())


def measured(work: Path, name: str) -> str:
    folder, entry = prepared(work, name), MODELS[name]
    decibels, transposes = import_quality(folder)
    with warnings.catch_warnings(action="ignore", category=fewbits.QualityWarning):
        result = fewbits.quantize(
            folder / "model.onnx", folder / "calibration.npz", output=folder / "result.tflite"
        )
    (folder / "report.json").write_bytes(msgspec.json.encode(result.report))
    samples, reference = pickle.loads((folder / "fresh.pickle").read_bytes())
    losses = entry.task.losses(
        entry.task.answers(Program(result.model), samples), reference, samples
    )
    worst = max(losses, key=lambda loss: loss.lost)
    size = len(result.model) / (folder / "model.onnx").stat().st_size
    return (
        f"| {name} | {entry.kind} | {entry.exporter} | {decibels:.0f} | {transposes} "
        f"| {result.report.verdict} | {worst.measure} | {worst.float_points:.1f} "
        f"| {worst.lost:.1f} ± {worst.error:.1f} | {size:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    arguments = parser.parse_args()
    print(f"| {COLUMNS} |")
    for name in arguments.names:
        try:
            print(measured(arguments.folder, name), flush=True)
        except fewbits.FewbitsError as error:
            print(f"| {name} | refused: {error} |", flush=True)


if __name__ == "__main__":
    main()
