"""Prepares a corpus as benchmark cases, and scores any tool's file on one.

    python -m benchmarks.cases CORPUS WORK --model minilm=PATH

A case is a folder with model.tflite, calibration.npz and eval.npz (ready arrays, keyed by input
name), case.json, the ground truth, and the float model's outputs on the eval split.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.metrics import CLASSIFYING, METRICS
from benchmarks.runtime import Runner, float_ops, sqnr_db
from quant.ir.grid import Array

TRUTH_KEYS = ("y", "box", "mask")


@dataclass(frozen=True)
class Case:
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def model(self) -> Path:
        return self.folder / "model.tflite"

    @property
    def calibration(self) -> Path:
        return self.folder / "calibration.npz"

    @property
    def eval(self) -> Path:
        return self.folder / "eval.npz"

    @cached_property
    def about(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / "case.json").read_text()))

    @cached_property
    def runner(self) -> Runner:
        return Runner(self.model)

    def samples(self, split: Path) -> Iterator[Sequence[Array]]:
        with np.load(split) as arrays:
            return zip(*(arrays[end["key"]] for end in self.runner.inputs), strict=True)

    @cached_property
    def float_outputs(self) -> list[Array]:
        cache = self.folder / "float_outputs.npz"
        if not cache.exists():
            np.savez(cache, *self.runner.run_all(self.samples(self.eval)))
        with np.load(cache) as arrays:
            return list(arrays.values())

    def metric(self, outputs: list[Array]) -> float | None:
        if not self.about["float_metric"]:
            return None
        truth = np.load(self.folder / "truth.npy")
        return METRICS[self.about["float_metric"]["name"]](outputs, truth)

    @property
    def classifies(self) -> bool:
        metric = METRICS.get((self.about["float_metric"] or {}).get("name", ""))
        return metric in CLASSIFYING or "classification" in self.about["task"]


@dataclass(frozen=True)
class Score:
    """`sqnr_db` is the mean of `output_sqnr_db`. Only classifiers have an agreement."""

    sqnr_db: float
    output_sqnr_db: list[float]
    metric: float | None
    float_metric: float | None
    agreement: float | None
    bytes: int
    float_ops: int


def score(case: Case | Path | str, tflite: Path | str, threads: int = 1) -> Score:
    """Measure a file against a case's float model, on the eval split. The case remembers it."""
    case, path = case if isinstance(case, Case) else Case(Path(case)), Path(tflite)
    memory = case.folder / "results" / f"{hashlib.sha256(path.read_bytes()).hexdigest()}.json"
    if not memory.exists():
        memory.parent.mkdir(exist_ok=True)
        memory.write_text(json.dumps(asdict(_measured(case, path, threads))))
    return Score(**json.loads(memory.read_text()))


def _measured(case: Case, path: Path, threads: int) -> Score:
    outputs = Runner(path, threads, like=case.runner).run_all(case.samples(case.eval))
    ratios = [sqnr_db(*pair) for pair in zip(case.float_outputs, outputs, strict=True)]
    same = outputs[0].argmax(-1) == case.float_outputs[0].argmax(-1)
    return Score(
        sqnr_db=float(np.mean(ratios)),
        output_sqnr_db=ratios,
        metric=case.metric(outputs),
        float_metric=case.metric(case.float_outputs),
        agreement=float(same.mean()) if case.classifies else None,
        bytes=path.stat().st_size,
        float_ops=len(float_ops(path)),
    )


def prepared_cases(work: Path, names: Sequence[str] = ()) -> list[Case]:
    """The cases of a work folder, the smallest model first; or those named."""
    cases = {
        path.parent.name: Case(path.parent.resolve()) for path in work.glob("*/float_outputs.npz")
    }
    if missing := [name for name in names if name not in cases] if cases else ["cases"]:
        raise SystemExit(f"{work} has no {', '.join(missing)}. Run benchmarks.cases first.")
    return [cases[name] for name in names] or sorted(
        cases.values(), key=lambda case: case.model.stat().st_size
    )


def prepare(about: dict[str, Any], model: Path, corpus: Path, work: Path) -> Case:
    """Write one case. `about` is its case.json, which names its data in the corpus."""
    case = Case(work / about["name"])
    case.folder.mkdir(parents=True, exist_ok=True)
    (case.folder / "float_outputs.npz").unlink(missing_ok=True)
    shutil.rmtree(case.folder / "results", ignore_errors=True)
    (case.folder / "case.json").write_text(json.dumps(about, indent=2))
    shutil.copyfile(model, case.model)
    data_keys = {end["name"]: end["data_key"] for end in about["inputs"]}
    for split in (case.calibration, case.eval):
        stored = _stored(
            corpus / "data" / about["data"]["set"] / split.name, about["data"][split.stem]
        )
        arrays: dict[str, Any] = {}
        for end in case.runner.inputs:
            values = stored[data_keys.get(end["name"]) or data_keys[end["key"]]]
            arrays[end["key"]] = _preprocessed(values, about["preprocessing"])
        if case.classifies and about["float_metric"] and split == case.eval:
            arrays["labels"] = stored["y"]
        np.savez(split, **arrays)
    np.save(case.folder / "truth.npy", next(stored[key] for key in TRUTH_KEYS if key in stored))
    stated, measured = (about["float_metric"] or {}).get("value"), case.metric(case.float_outputs)
    print(
        f"{case.name}: float metric {measured and round(measured, 4)}, stated {stated}", flush=True
    )
    if stated and measured is not None and abs(measured - stated) > 0.003:
        raise SystemExit(f"{case.name} does not reproduce its float metric.")
    return case


def _stored(split: Path, count: int) -> dict[str, Array]:
    with np.load(split) as file:
        arrays = {key: values[:count] for key, values in file.items()}
    if "files" in arrays:
        images = (Image.open(split.parent / name).convert("RGB") for name in arrays["files"])
        arrays["x"] = np.stack([np.asarray(image) for image in images])
    return arrays


def _preprocessed(values: Array, how: dict[str, Any]) -> Array:
    if "scale" not in how:
        return values
    if size := how.get("size"):
        values = np.stack([np.asarray(Image.fromarray(x).resize((size, size))) for x in values])
    values = values.astype(np.float32)
    values *= np.float32(how["scale"])
    values -= np.float32(how["mean"])
    values /= np.float32(how["std"])
    return values


def main() -> None:
    parser = argparse.ArgumentParser(description="Prepare a corpus as benchmark cases.")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--case", nargs="+", default=[], help="only these")
    parser.add_argument(
        "--model",
        action="append",
        default=[],
        metavar="CASE=FILE",
        help="the .tflite of a case whose model the corpus does not store",
    )
    arguments = parser.parse_args()
    models = dict(given.split("=", 1) for given in arguments.model)
    for path in sorted(arguments.corpus.glob("*/case.json")):
        about = json.loads(path.read_text())
        name = about["name"]
        model = Path(models.get(name, path.with_name("model.tflite")))
        if not about["data"] or name not in (arguments.case or [name]):
            continue
        if model.exists():
            prepare(about, model, arguments.corpus, arguments.work)
        else:
            print(f"{name}: left out; build its model and pass --model {name}=FILE")


if __name__ == "__main__":
    main()
