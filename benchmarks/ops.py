"""Quantizes each graph of a folder on seeded data, and says whether it came out integer.

python -m benchmarks.ops CORPUS/ops
"""

from __future__ import annotations

import argparse
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import get_args

from benchmarks.processes import Failure
from benchmarks.runtime import float_ops
from benchmarks.tables import print_table, save
from benchmarks.tools import Recipe, run_command
from quant.api.recipe import Effort, Scheme
from quant.backends.litert.reader import read_file
from quant.data import synthetic_samples
from quant.data.spool import spool

ENOUGH_DB = 25


@dataclass
class Outcome:
    """`sqnr_db` is the worst output's, on the samples that the job kept out of its fit."""

    graph: str
    outcome: str
    sqnr_db: float | None = None
    float_ops: str = ""
    said: str = ""


def seeded_data(path: Path, count: int, folder: Path) -> Path:
    model = read_file(path)
    samples = (
        {f"{entry.key or 'main'}/#{place}": values for place, values in enumerate(sample)}
        for entry in model.entries()
        for sample in synthetic_samples(model, entry, count)
    )
    return spool(samples, folder)


def attempt(path: Path, recipe: Recipe, count: int) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "result.tflite")
        try:
            _, report = run_command(path, seeded_data(path, count, Path(folder)), recipe, output)
        except Failure as failure:
            is_quantized = any(tensor.grid for tensor in read_file(path).tensors())
            is_fine = is_quantized and failure.status == 2
            return Outcome(path.stem, "refused" if is_fine else "FAILED", said=str(failure))
        left = Counter(float_ops(output))
    worst = min(float(output["sqnr_db"]) for output in report["outputs"])
    outcome = "FLOAT LEFT" if left else "ok" if worst >= ENOUGH_DB else "LOW"
    codes = sorted({finding["code"] for finding in report["findings"]})
    listed = ", ".join(f"{count} {op}" for op, count in left.items())
    return Outcome(path.stem, outcome, worst, listed, ", ".join(codes))


def main() -> None:
    parser = argparse.ArgumentParser(description="Quantize each graph of a folder.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--match", default="*", help="a pattern on the files' names")
    parser.add_argument("--scheme", choices=get_args(Scheme), default="w8a8")
    parser.add_argument("--effort", choices=get_args(Effort), default="fast")
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    recipe = {"scheme": options.scheme, "effort": options.effort}
    paths = sorted(options.folder.resolve().glob(f"{options.match}.tflite"))
    outcomes = [asdict(attempt(path, recipe, options.samples)) for path in paths]
    header = ["graph", "outcome", "worst SQNR dB", "float ops", "findings or error"]
    print_table("Graphs", header, (list(outcome.values()) for outcome in outcomes))
    totals = Counter(outcome["outcome"] for outcome in outcomes)
    print_table("Totals", ["outcome", "graphs"], totals.most_common())
    if options.json:
        save(options.json, outcomes)
    raise SystemExit("FAILED" in totals)


if __name__ == "__main__":
    main()
