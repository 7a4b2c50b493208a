"""Language models beside litert-quantizer: KL, size, the job's cost, and prefill and decode time.

    python -m benchmarks.language WORK MODEL CALIBRATION.npy EVAL.npy [--bits 8] [--tools ...]

The rows are token ids, [rows, length]. Files that WORK already has are only scored again. The
scoring uses LiteRT's public interface, and none of fewbits.
"""

from __future__ import annotations

import argparse
import json
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from benchmarks import processes
from benchmarks.tables import print_table, save
from quant.ir.grid import Array

TOOLS = ("fewbits", "fewbits-no-data", "min-max", "octav", "gptq")
TIMED_RUNS = 20


def make(tool: str, bits: int, model: Path, rows: Path, output: Path) -> dict[str, float]:
    command: list[object] = [sys.executable, "-m", "benchmarks.language_peer"]
    command += [tool, bits, model, rows, output]
    if tool.startswith("fewbits"):
        weights = {"num_bits": bits, "narrow_range": bits == 8, "block_size": 32}
        recipe = output.with_suffix(".recipe.json")
        recipe.write_text(json.dumps({"scheme": "dynamic", "weights": weights}))
        command = [processes.FEWBITS, "quantize", model, "--recipe", recipe, "--output", output]
        command += ["--data", rows] if tool == "fewbits" else []
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    cost = processes.run(command, fine=(0, 3))
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    busy = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return {"job s": cost.seconds, "CPU s": busy, "peak MB": cost.peak_mb}


def _feed(runner: Any, tokens: Array, start: int) -> dict[str, Array]:
    """A signature's inputs for tokens from a position on, with an empty cache."""
    feed = {n: np.zeros(d["shape"], d["dtype"]) for n, d in runner.get_input_details().items()}
    positions = np.arange(start, start + tokens.size, dtype=np.int32)
    feed |= {"tokens": tokens.reshape(1, -1), "input_pos": positions}
    if "mask" in feed:
        hidden = np.arange(feed["mask"].shape[-1]) > positions[:, None]
        feed["mask"] = np.where(hidden, np.float32(-1e30), np.float32(0))[None, None]
    return feed


def logits_of(path: Path, rows: Array) -> Iterator[Array]:
    interpreter = Interpreter(str(path))
    signatures = interpreter.get_signature_list()
    runner = interpreter.get_signature_runner("decode" if "decode" in signatures else None)
    for row in rows:
        if "decode" not in signatures:
            (name,) = runner.get_input_details()
            yield next(iter(runner(**{name: row[None]}).values()))[0]
            continue
        cache: dict[str, Array] = {}
        steps = []
        for position in range(len(row)):
            cache = runner(**_feed(runner, row[position : position + 1], position) | cache)
            steps.append(cache.pop("logits").ravel())
        yield np.array(steps)


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def score(path: Path, rows: Array, expected: Array) -> dict[str, float]:
    figures = []
    for row, theirs, ours in zip(rows, expected, logits_of(path, rows), strict=True):
        p, q = _log_softmax(theirs), _log_softmax(ours)
        surprise = -q[np.arange(len(row) - 1), row[1:]].mean()
        same = (p.argmax(axis=1) == q.argmax(axis=1)).mean()
        figures.append([(np.exp(p) * (p - q)).sum(axis=1).mean(), same, surprise])
    kl, same, surprise = np.mean(figures, axis=0, dtype=float)
    return {"KL": kl, "same token": same, "perplexity": float(np.exp(surprise))}


def milliseconds(paths: list[Path]) -> list[dict[str, float]]:
    """Each signature's fastest run on one thread, with the files taking turns."""
    interpreters = [Interpreter(str(path)) for path in paths]
    found: list[dict[str, float]] = [{} for _ in paths]
    for key in interpreters[0].get_signature_list():
        runners = [interpreter.get_signature_runner(key) for interpreter in interpreters]
        for runner in runners:
            details = runner.get_input_details()
            runner(**{name: np.zeros(d["shape"], d["dtype"]) for name, d in details.items()})
        for _ in range(TIMED_RUNS):
            for times, runner in zip(found, runners, strict=True):
                start = time.perf_counter()
                runner._interpreter_wrapper.Invoke(runner._subgraph_index)  # no copy of the cache
                taken = 1e3 * (time.perf_counter() - start)
                times[f"{key} ms"] = min(times.get(f"{key} ms", taken), taken)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("work", "model", "calibration", "eval"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--bits", type=int, default=4, choices=(4, 8))
    parser.add_argument("--tools", nargs="+", default=TOOLS, choices=TOOLS)
    parser.add_argument("--rows", type=int, default=64, help="how many to score on; 0 only times")
    arguments = parser.parse_args()
    model, rows = arguments.model.resolve(), np.load(arguments.eval)[: arguments.rows]
    work = arguments.work.resolve() / model.stem
    work.mkdir(parents=True, exist_ok=True)
    floats = work / f"{arguments.eval.stem}-{len(rows)}.npy"
    if not floats.exists():
        np.save(floats, np.array(list(logits_of(model, rows))))

    paths = [work / f"{tool}-{arguments.bits}.tflite" for tool in arguments.tools]
    results = {}
    for tool, path in zip(arguments.tools, paths, strict=True):
        costs = path.with_suffix(".cost.json")
        if not (path.exists() and costs.exists()):
            cost = make(tool, arguments.bits, model, arguments.calibration.resolve(), path)
            costs.write_text(json.dumps(cost))
        figures = score(path, rows, np.load(floats, mmap_mode="r")) if len(rows) else {}
        results[tool] = figures | {"MB": path.stat().st_size / 1e6} | json.loads(costs.read_text())
    for result, times in zip(results.values(), milliseconds(paths), strict=True):
        result |= times
    header = ["tool", *next(iter(results.values()))]
    table = [[tool, *figures.values()] for tool, figures in results.items()]
    print_table(f"{model.stem}, {arguments.bits} bits", header, table)
    save(work / f"results-{arguments.bits}.json", results)


if __name__ == "__main__":
    main()
