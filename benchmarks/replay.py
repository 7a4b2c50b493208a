"""Holds a refactor to the bytes that the engine wrote before it.

    python -m benchmarks.replay WORK before.json    # the first run records
    python -m benchmarks.replay WORK before.json    # later runs compare

Every case is quantized in every scheme for every target, on a few samples.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import get_args
from unittest import mock

import numpy as np

from benchmarks.cases import Case, prepared_cases
from quant.api.errors import FewbitsError
from quant.api.recipe import Recipe, Scheme, TargetName
from quant.api.requests import Quantize
from quant.engine import handle

SAMPLES = 12


def digests(case: Case, folder: Path) -> Iterator[tuple[str, str]]:
    data, output = folder / "data.npz", folder / "result.tflite"
    with np.load(case.calibration) as arrays:
        np.savez(data, **{key: values[:SAMPLES] for key, values in arrays.items()})
    for scheme, target in product(get_args(Scheme), get_args(TargetName)):
        # The methods are the same on every target, so devices run them only under auto.
        fitted = scheme == "auto" or target == "litert"
        recipe = Recipe(scheme=scheme, target=target, effort="balanced" if fitted else "fast")
        job = Quantize(
            model=str(case.model), data=str(data), output=str(output), recipe=recipe, threads=1
        )
        try:
            handle(job, lambda *_: None)
            digest = hashlib.sha256(output.read_bytes()).hexdigest()
        except FewbitsError as error:
            digest = error.code
        yield f"{case.name} {scheme} {target}", digest


def main() -> int:
    parser = argparse.ArgumentParser(description="Record or compare the bytes of every result.")
    parser.add_argument("work", type=Path)
    parser.add_argument("record", type=Path)
    parser.add_argument("--case", nargs="+", default=[], help="only these")
    arguments = parser.parse_args()
    recorded = json.loads(arguments.record.read_text()) if arguments.record.exists() else {}
    found: dict[str, str] = {}
    # The devices' own tools take most of the time, and change no byte.
    no_tools = mock.patch("quant.check.devices.tool_of", return_value=("", None))
    with no_tools, tempfile.TemporaryDirectory() as folder:
        for case in prepared_cases(arguments.work, arguments.case):
            found.update(digests(case, Path(folder)))
    changed = [job for job, digest in found.items() if recorded.setdefault(job, digest) != digest]
    arguments.record.write_text(json.dumps(recorded, indent=1))
    print(*changed, f"{len(changed)} of {len(found)} jobs differ", sep="\n")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main())
