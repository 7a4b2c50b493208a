"""Runs one tool on one case, through one interface."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Case
from benchmarks.processes import FEWBITS, Cost, Failure, run, watching
from quant.backends.litert.reader import read_file
from quant.backends.litert.writer import serialize
from quant.ir.graph import Signature
from quant.ir.weights import Weight

DEGRADED = 3  # the exit status when a file is written but its verdict is not ok
_LIBRARY_SCRIPT = """
import json, pathlib, sys, fewbits
model, data, output, recipe, verdict = sys.argv[1:]
result = fewbits.quantize(model, data=data, output=output, recipe=json.loads(recipe))
pathlib.Path(verdict).write_text(json.dumps({"verdict": result.report.verdict}))
"""

Recipe = dict[str, Any]


def run_peer(tool: str, scheme: str, case: Case, output: Path) -> Cost:
    keys = [end["key"] for end in case.runner.inputs]
    files = _copy_for_peers(case, keys), case.calibration, output
    return run([sys.executable, "-m", "benchmarks.peers", tool, scheme, *files, *keys])


def _copy_for_peers(case: Case, keys: list[str]) -> Path:
    """They need a signature, float32 weights and current operator codes. This is not timed."""
    copy = case.folder / "results" / "for_peers.tflite"
    if copy.exists():
        return copy
    model = read_file(case.model)
    graph = model.subgraphs[0]
    halves = [op for op in graph.ops if op.kind == "DEQUANTIZE" and op.input(0).is_constant]
    if model.signatures and not halves:
        return case.model
    for op in halves:
        op.output.weight = Weight(op.input(0).values.astype(np.float32))
        graph.ops.remove(op)
    inputs = {key: place for place, key in enumerate(keys)}
    outputs = {tensor.name: place for place, tensor in enumerate(graph.outputs)}
    model.signatures = [Signature("serving_default", 0, inputs, outputs)]
    model.metadata, model.appended = {}, b""
    copy.write_bytes(serialize(model))
    return copy


def run_command(model: Path, data: Path | None, recipe: Recipe, output: Path) -> tuple[Cost, Any]:
    """The cost and the report, which is left beside the output."""
    recipe_file, report = output.with_suffix(".recipe.json"), output.with_suffix(".report.json")
    recipe_file.write_text(json.dumps(recipe))
    options = ["--recipe", recipe_file, "--report", report, *(["--data", data] if data else [])]
    cost = run([FEWBITS, "quantize", model, "-o", output, *options], fine=(0, DEGRADED))
    return cost, json.loads(report.read_text())


def run_library(model: Path, data: Path, recipe: Recipe, output: Path) -> tuple[Cost, Any]:
    report = output.with_suffix(".report.json")
    arguments = model, data, output, json.dumps(recipe), report
    cost = run([sys.executable, "-c", _LIBRARY_SCRIPT, *arguments])
    return cost, json.loads(report.read_text())


@dataclass
class Server:
    """A running `fewbits serve`, used with curl alone."""

    url: str
    pid: int

    def run(self, model: Path, data: Path, recipe: Recipe, output: Path) -> tuple[Cost, Any]:
        """The time is from submission to download, with the uploads in place."""
        model_id, data_id = self._upload("models", model), self._upload("datasets", data)
        body = json.dumps({"model_id": model_id, "dataset_id": data_id, "recipe": recipe})
        with watching(self.pid, time.perf_counter()) as cost:
            job = self._wait("jobs", self._curl("jobs", "--json", body))
            if job["status"] == "succeeded":
                self._curl(f"jobs/{job['id']}/model", "--output", str(output))
        # Deleting the model drops what the service has cached, so a repeat does the whole job.
        for path in (f"jobs/{job['id']}", f"models/{model_id}", f"datasets/{data_id}"):
            self._curl(path, "--request", "DELETE")
        if job["status"] != "succeeded":
            raise Failure(job["error"]["message"])
        return cost, job

    def _upload(self, kind: str, path: Path) -> str:
        return str(self._wait(kind, self._curl(kind, "--form", f'file=@"{path}"'))["id"])

    def _wait(self, kind: str, item: Any) -> Any:
        while item["status"] in ("queued", "running"):
            item = self._curl(f"{kind}/{item['id']}?wait=30")
        return item

    def _curl(self, path: str, *options: str) -> Any:
        command = ["curl", "-sS", "--fail-with-body", *options, f"{self.url}/v1/{path}"]
        answer = subprocess.run(command, capture_output=True, text=True, check=False)
        if answer.returncode:
            raise Failure(answer.stdout or answer.stderr)
        return json.loads(answer.stdout or "null")


@contextmanager
def serving(warm_tensorflow: bool = False) -> Iterator[Server]:
    """A service of our own on a free port."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("FEWBITS_")}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [FEWBITS, "serve", "--port", "0", "--data-dir", folder],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=kept | {"FEWBITS_WARM_TENSORFLOW": str(warm_tensorflow)},
        ) as process,
    ):
        try:
            assert process.stdout
            if not (address := re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())):
                raise SystemExit("`fewbits serve` did not start. Run it by hand to see why.")
            yield Server(address[0], process.pid)
        finally:
            process.terminate()
