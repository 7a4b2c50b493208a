"""Prints results as Markdown, and saves them as JSON with the machine that gave them."""

from __future__ import annotations

import json
import os
import platform
import re
import sys
from collections.abc import Iterable, Sequence
from importlib.metadata import distributions
from pathlib import Path

PACKAGES = ("fewbits", "ai-edge-litert", "litert-quantizer", "tensorflow", "numpy")


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"
    return "" if value is None else str(value).replace("|", "\\|")


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(cell, row))} |", flush=True)


def save(path: Path, results: object) -> None:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = {
        "processor": processor[1] if processor else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "load": os.getloadavg()[0],
        "python": platform.python_version(),
    }
    versions = {d.name: d.version for d in distributions() if d.name.replace("_", "-") in PACKAGES}
    record = {"arguments": sys.argv[1:], "machine": machine, "versions": versions}
    path.write_text(json.dumps(record | {"results": results}, indent=2))
    print(f"\nSaved {path}", file=sys.stderr)
