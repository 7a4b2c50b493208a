"""Runs all of ONNX's node test cases: `python -m benchmarks.onnx.nodes`.

Each runs as it is given, and again with all inputs but the first as constants.
"""

from __future__ import annotations

import sys
import tempfile
from collections import Counter
from pathlib import Path

from testkit.onnx_cases import node_cases, outcome


def main() -> int:
    cases, wrong = node_cases(), 0
    with tempfile.TemporaryDirectory() as folder:
        for frozen in (False, True):
            counts = Counter[str]()
            for case in cases:
                result, cause = outcome(case, Path(folder), frozen)
                counts[result] += 1
                if result == "wrong":
                    print(f"{case.name}: {cause}")
            wrong += counts["wrong"]
            print("with constants" if frozen else "as given", len(cases), dict(counts))
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
