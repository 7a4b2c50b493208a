"""Draws fake-quant graphs, quantizes them with no data, and holds each layer to TensorFlow's.

python -m benchmarks.fake_quant [--graphs 500] [--seed 0]
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from testkit.fake_quant import faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="of the first graph")
    arguments = parser.parse_args()
    counts: Counter[str] = Counter()
    equal = []
    for seed in range(arguments.seed, arguments.seed + arguments.graphs):
        with tempfile.TemporaryDirectory() as folder:
            found, matches = faults(seed, Path(folder))
        counts.update(graphs=1, layers=len(matches), failures=bool(found))
        equal += [match.equal for match in matches if not match.rounds_twice]
        if found:
            print(
                f"seed {seed}: {'; '.join(found)}",
                *(m.label for m in matches),
                sep="\n    ",
                flush=True,
            )
    print(*(f"{count} {name}" for name, count in counts.items()), sep=", ")
    print(f"equal to TensorFlow: {np.mean(equal):.3%} on average, {min(equal):.2%} at least")
    return int(counts["failures"] > 0)


if __name__ == "__main__":
    sys.exit(main())
