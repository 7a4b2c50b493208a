"""How a 4-bit job's time and memory grow with a language model's depth.

    python -m benchmarks.language_depth WORK [--width 512] [--depths 2 4 8]

The weights are seeded, so the figures say nothing of accuracy.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from benchmarks.language import make
from benchmarks.tables import print_table, save
from quant.backends.litert.writer import write
from testkit.language_models import Transformer, token_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--depths", type=int, nargs="+", default=[2, 4, 8])
    arguments = parser.parse_args()
    work, width = arguments.work.resolve(), arguments.width
    work.mkdir(parents=True, exist_ok=True)
    np.save(rows := work / "rows.npy", token_rows(256, 32))
    results = []
    for depth in arguments.depths:
        with (model := work / "model.tflite").open("wb") as file:
            write(Transformer(depth=depth, width=width, hidden=3 * width).plain(32), file)
        cost = make("fewbits", 4, model, rows, work / "result.tflite")
        results.append({"blocks": depth, "source MB": model.stat().st_size / 1e6} | cost)
    print_table(f"Width {width}", list(results[0]), (list(row.values()) for row in results))
    save(work / "depth.json", results)


if __name__ == "__main__":
    main()
