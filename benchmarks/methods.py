"""What each accuracy method adds, as SQNR on evaluation samples.

OPENBLAS_NUM_THREADS=1 python -m benchmarks.methods WORK [--scheme w4a8]
"""

from __future__ import annotations

import argparse
from pathlib import Path
from statistics import fmean

from benchmarks.cases import Case, prepared_cases
from benchmarks.peers import THREADS
from benchmarks.tables import print_table
from quant.api.recipe import Recipe
from quant.data.workload import HELD_SHARE, open_workload
from quant.evaluate.reference import Reference
from quant.evaluate.survey import survey
from quant.importers import load
from quant.passes.canonicalize import canonicalize
from quant.search.attempts import Attempts
from quant.search.quantizer import Quantizer
from quant.system.stages import Stages

STEPS = ["rewrites and min/max", "+ ranges", "+ equalization", "+ refitting"]


def sqnr_by_step(case: Case, recipe: Recipe, samples: int) -> list[float]:
    source = load(case.model, recipe).model
    model = canonicalize(source, recipe, True)[0]
    workload = open_workload(model, recipe, str(case.calibration), str(case.eval), HELD_SHARE)
    calls = {key: subset.spread(samples) for key, subset in workload.check.items()}
    with Reference(source, THREADS) as reference:
        workload, stages = survey(reference, model, workload, recipe), Stages(lambda *_: None)
        quantizer = Quantizer(model, recipe, workload.fit, reference.tasks, THREADS, stages)
        plain = quantizer.plain(recipe)
        equalized = quantizer.balanced(plain)
        steps = plain, quantizer.balanced(plain, False), equalized, quantizer.refitted(equalized)
        with Attempts(quantizer, reference, workload) as runs:
            return [runs.measure(runs.write(step), calls).sqnr_db for step in steps]


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure what each accuracy method adds.")
    parser.add_argument("work", type=Path, help="a folder that benchmarks.cases has prepared")
    parser.add_argument("--case", nargs="+", default=[])
    parser.add_argument("--scheme", choices=["w8a8", "w4a8"], default="w8a8")
    parser.add_argument("--samples", type=int, default=128)
    options = parser.parse_args()
    recipe = Recipe(scheme=options.scheme, io="float32")
    cases = prepared_cases(options.work, options.case)
    found = {case.name: sqnr_by_step(case, recipe, options.samples) for case in cases}
    found["mean"] = list(map(fmean, zip(*found.values(), strict=True)))
    print_table("SQNR in dB", ["case", *STEPS], ([name, *row] for name, row in found.items()))


if __name__ == "__main__":
    main()
