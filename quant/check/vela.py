"""Compiles a file with Vela, to learn what stays on the CPU and what the NPU would need."""

from __future__ import annotations

import csv
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from quant.backends.litert.reader import read
from quant.ir.graph import Op
from quant.system.isolate import ToolError, isolated

# Which ops an NPU takes does not depend on its size. The estimates do.
ACCELERATORS = {"ethos-u55": "ethos-u55-128", "ethos-u85": "ethos-u85-256"}

_BYTES_PER_SECOND = 10_000  # far slower than any file that it can compile
_NPU_OP = "ethos-u"
_WARNING = re.compile(r"operator: \w+, ofm: '(.*)'\nReason: (.*)")


@dataclass
class CpuOp:
    """An op of the compiled file that is not on the NPU."""

    label: str
    tensor: str
    reason: str | None


@dataclass
class Compiled:
    """Sizes and estimates are for Vela's default system and memory mode."""

    cpu_ops: list[CpuOp]
    arena_bytes: int
    flash_bytes: int
    estimates: dict[str, float]


def compile_file(path: Path, target: str) -> Compiled:
    """Vela's exit status says nothing of the CPU, so its output file is read."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "model.tflite").symlink_to(path.resolve())  # Vela goes by the extension
        seconds = path.stat().st_size / _BYTES_PER_SECOND
        _, log = isolated(lambda: _compile(folder, ACCELERATORS[target]), seconds)
        written, tables = folder / "model_vela.tflite", list(folder.glob("*_summary_*.csv"))
        if not written.exists() or not tables:
            raise ToolError("it wrote no file", log, crashed=False)
        content = written.read_bytes()
        summary = next(csv.DictReader(tables[0].read_text().splitlines()))
    reasons = dict(_WARNING.findall(log))
    cpu_ops = [
        CpuOp(op.label, name, reasons.get(name))
        for op in read(content).ops()
        if op.label != _NPU_OP and (name := _source_name(op))
    ]
    arena_area = summary["feature_map_storage_area"].lower()
    estimates = {
        "inference_ms": float(summary["inference_time"]) * 1e3,
        "clock_mhz": float(summary["core_clock"]) / 1e6,
        "cycles": float(summary["cycles_total"]),
        "macs": float(summary["nn_macs"]),
        "sram_bytes": float(summary["sram_memory_used"]) * 1024,
    }
    arena_bytes = round(float(summary[f"{arena_area}_memory_used"]) * 1024)
    return Compiled(cpu_ops, arena_bytes, len(content), estimates)


def _source_name(op: Op) -> str:
    """Vela renames a mask that passes between the CPU and the NPU."""
    mask = bool(op.outputs) and op.output.dtype == "bool"
    return (op.name.removesuffix("_int8") if mask else op.name) or op.label


def _compile(folder: Path, accelerator: str) -> None:
    from ethosu.vela.vela import main

    arguments = ["--accelerator-config", accelerator, "--output-dir", str(folder)]
    main([str(folder / "model.tflite"), *arguments])
