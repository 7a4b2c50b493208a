"""Holds fewbits' files and verdicts to the real Micro interpreter and to Vela.

    python -m benchmarks.targets models WORK [--case kws] [--model ad01=PATH] [--effort fast]
    python -m benchmarks.targets ops FOLDER

`models` quantizes prepared cases for each device. `ops` takes every .tflite of a folder, and sets
the tables' verdict beside the tool's: for the file as it is, and for what fewbits makes of it.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import prepared_cases
from benchmarks.tables import print_table
from quant.api.errors import FewbitsError
from quant.api.recipe import parse_recipe
from quant.api.report import Report
from quant.api.requests import Quantize
from quant.backends.litert.reader import read_file
from quant.backends.registry import BACKENDS
from quant.check.devices import judge_unseen, table_refusals
from quant.data import synthetic_samples
from quant.engine import handle

DEVICES = [name for name, target in BACKENDS.items() if target.is_device]
SMALL_CASES = ["resnet8", "vww_96", "kws", "wakeword"]
MADE_SAMPLES = 64


def quantized(model: Path, data: Path, folder: Path, **recipe: Any) -> Report | str:
    """The report, or why the job was refused."""
    output = str(folder / "result.tflite")
    request = Quantize(model=str(model), data=str(data), output=output, recipe=parse_recipe(recipe))
    try:
        report = handle(request, lambda stage, fraction: None)
    except FewbitsError as error:
        return f"{error.code}: {error.message.partition(' Replace')[0][:160]}"
    assert isinstance(report, Report)
    return report


def made_data(model: Path, folder: Path) -> Path:
    """Seeded samples for every signature of a model that has no data."""
    graph, arrays = read_file(model), {}
    for entry in graph.entries():
        samples = synthetic_samples(graph, entry, MADE_SAMPLES)
        columns = zip(*(samples[index] for index in range(MADE_SAMPLES)), strict=True)
        prefix = f"{entry.key}/" if len(graph.entries()) > 1 else ""
        for name, column in zip(entry.input_names, columns, strict=True):
            arrays[prefix + name] = np.stack(column)
    np.savez(folder / "made.npz", allow_pickle=False, **arrays)
    return folder / "made.npz"


def model_rows(options: argparse.Namespace, folder: Path) -> Iterator[list[object]]:
    cases = prepared_cases(options.path, options.case or SMALL_CASES)
    files: dict[str, tuple[Path, Path | None]] = {c.name: (c.model, c.calibration) for c in cases}
    for name, _, path in (pair.partition("=") for pair in options.model):
        files[name] = Path(path), None
    choices = options.target or DEVICES, options.scheme or ["w8a8", "w4a8"]
    for (name, (model, data)), target, scheme in product(files.items(), *choices):
        data = data or made_data(model, folder)
        report = quantized(model, data, folder, target=target, scheme=scheme, effort=options.effort)
        if isinstance(report, str):
            yield [name, target, scheme, *[None] * 6, report]
            continue
        fit = report.target
        notes = [found.message for found in report.findings if found.code == "micro_rounding"]
        notes += [refusal.reason for refusal in fit.refusals]
        figures = report.sqnr_db, fit.max_step_difference, len(fit.cpu_ops)
        needs = fit.arena_bytes, fit.flash_bytes, fit.estimates.get("inference_ms")
        yield [name, target, scheme, *figures, *needs, " ".join(notes)]


def op_rows(options: argparse.Namespace, folder: Path) -> Iterator[list[object]]:
    for path, name in product(sorted(options.path.glob("*.tflite")), options.target or DEVICES):
        model, target = read_file(path), BACKENDS[name]
        verdicts = [
            not table_refusals(model, target),
            judge_unseen(path, model, target).fit.accepted,
        ]
        report = quantized(
            path, made_data(path, folder), folder, target=name, effort=options.effort
        )
        if isinstance(report, str):
            yield [path.stem, name, *verdicts, None, None, None, report]
        else:
            listed = table_refusals(read_file(folder / "result.tflite"), target)
            yield [
                path.stem,
                name,
                *verdicts,
                not listed,
                report.target.accepted,
                report.sqnr_db,
                "",
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Check device targets with their real tools.")
    parser.add_argument("kind", choices=["models", "ops"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--case", action="append")
    parser.add_argument("--model", action="append", default=[], metavar="NAME=PATH")
    parser.add_argument("--target", action="append", choices=DEVICES)
    parser.add_argument("--scheme", action="append")
    parser.add_argument("--effort", default="balanced")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.kind == "models":
            header = "model,target,scheme,dB,steps,CPU ops,arena,flash,NPU ms,note"
            rows = model_rows(options, Path(folder))
        else:
            header = "graph,target,table,tool,result by table,result by tool,dB,refusal"
            rows = op_rows(options, Path(folder))
        print_table(f"Device targets at effort {options.effort}", header.split(","), rows)


if __name__ == "__main__":
    main()
