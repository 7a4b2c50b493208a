"""Runs every op, in every form that a target's table has, on the real thing.

    python -m benchmarks.forms runtimes 2.14=PYTHON litert-1.2=PYTHON litert-2.4=PYTHON
    python -m benchmarks.forms arm PYTHON
    python -m benchmarks.forms cmsis-nn RUNNER
    python -m benchmarks.forms gpu

PYTHON is that of an environment with the release, or a script that starts one under qemu. RUNNER
is a build of TFLite Micro with CMSIS-NN. It takes a model's path, reads each sample's raw inputs
from standard input, and writes the raw outputs. The status is 1 if any file disagrees.
"""

from __future__ import annotations

import argparse
import fnmatch
import pickle
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import cast
from unittest import mock

import numpy as np

from benchmarks.forms.catalogue import File, write_files
from benchmarks.tables import print_table
from quant.api.recipe import DEFAULT_RUNTIME, RUNTIMES, Runtime
from quant.backends.litert.gpu_session import GpuSession
from quant.backends.litert.releases import is_later, oldest_runtime
from quant.backends.litert.runtime import Session, to_real
from quant.check import gpu_run, micro_run
from quant.ir.grid import Array
from quant.system.isolate import ToolError, isolated

# Sound kernels differ by a rounding or two. The wrong ones that were found are off by a fifth.
_CLOSE = 0.04
_MICRO_STEPS = {"int8": 1, "uint8": 1, "int16": 128}

Outputs = list[list[Array]]
Fault = tuple[str, str, str]


def decoded(file: File, raw: list[list[bytes]]) -> Outputs:
    tensors = file.model.subgraphs[0].outputs
    return [[np.frombuffer(b, t.dtype) for b, t in zip(row, tensors, strict=True)] for row in raw]


def distance(file: File, found: Outputs) -> str | None:
    """From this machine's LiteRT, if that is more than sound kernels differ by."""
    session, tensors = Session(file.path), file.model.subgraphs[0].outputs

    def real(rows: Outputs) -> Array:
        pairs = (pair for row in rows for pair in zip(row, tensors, strict=True))
        return np.concatenate([to_real(*pair).ravel() for pair in pairs]).astype(float)

    wanted, got = real(list(map(session.run, file.samples))), real(found)
    if wanted.size != got.size:
        return "its outputs have other sizes"
    last = [op.input(0) for op in file.model.ops() if op.outputs and op.output in tensors]
    step = max((t.grid.step for t in (*tensors, *last) if t.grid), default=0.0)
    gap = (np.abs(wanted - got).max(initial=0) - step) / (np.abs(wanted).max(initial=0) + 1e-9)
    return None if gap <= _CLOSE else f"it is off by {gap:.0%} of the peak"


def run_elsewhere(python: str, files: list[File], kernels: str) -> dict[str, str | None]:
    """What is wrong with each file on another Python's runtime."""
    folder = files[0].path.parent
    command = [python, str(Path(__file__).with_name("run_files.py")), str(folder), kernels]
    subprocess.run([*command, folder / "answer"], check=True, stderr=subprocess.DEVNULL)
    answers = pickle.loads((folder / "answer").read_bytes())
    return {
        file.name: raw
        if isinstance(raw := answers[file.name], str)
        else distance(file, decoded(file, raw))
        for file in files
    }


def on_runtimes(options: argparse.Namespace, folder: Path) -> Iterator[Fault | int]:
    pythons = cast(dict[Runtime, str], dict(pair.split("=", 1) for pair in options.programs))
    files: dict[bytes, File] = {}

    def add(runtime: Runtime | None, wanted: Callable[[str], bool]) -> None:
        for file in write_files(folder, wanted, target="litert", runtime=runtime)[0]:
            if files.setdefault(file.path.read_bytes(), file) is not file:
                file.path.unlink()

    add(None, options.wanted)
    # A runtime changes only the files that are too new for it, and a few that avoid a new form.
    late = {f.name for f in files.values() if oldest_runtime(f.model)[0] != RUNTIMES[0]}
    for runtime in (RUNTIMES[0], DEFAULT_RUNTIME):
        add(runtime, late.__contains__)
    add(RUNTIMES[-1], lambda name: options.wanted(name) and ("dynamic" in name or " io " in name))
    yield len(files)
    oldest = {file.name: oldest_runtime(file.model)[0] for file in files.values()}
    for release, python in pythons.items():
        runs = [run_elsewhere(python, list(files.values()), k) for k in ("xnnpack", "builtin")]
        for name, needed in oldest.items():
            fault = runs[0][name] or runs[1][name]
            if fault and not is_later(needed, release):
                yield name, release, fault
            elif not fault and RUNTIMES.index(needed) == RUNTIMES.index(release) + 1:
                yield name, release, f"it runs, though its min_runtime is {needed}"


def on_arm(options: argparse.Namespace, folder: Path) -> Iterator[Fault | int]:
    files = write_files(folder, options.wanted, target="litert")[0]
    yield len(files)
    faults = run_elsewhere(options.programs[0], files, "xnnpack")
    yield from ((name, "arm", fault) for name, fault in faults.items() if fault)


def on_cmsis_nn(options: argparse.Namespace, folder: Path) -> Iterator[Fault | int]:
    from tflite_micro import runtime  # noqa: F401  # here, so that each forked run has it

    files, refused = write_files(folder, options.wanted, target="tflite-micro")
    yield len(files)
    print(f"Refused: {', '.join(refused) or 'none'}")
    for file in files:
        fed = b"".join(values.tobytes() for sample in file.samples for values in sample)
        ran = subprocess.run([options.programs[0], file.path], input=fed, capture_output=True)
        if ran.returncode:
            yield file.name, "CMSIS-NN", f"status {ran.returncode}: {ran.stderr.decode()[:100]}"
            continue
        run = partial(micro_run.on_micro, file.path.read_bytes(), file.model, file.samples)
        offset = 0
        for wanted in (values for row in isolated(run)[0] for values in row):
            got = np.frombuffer(ran.stdout, wanted.dtype, wanted.size, offset)
            gap, offset = np.abs(wanted.ravel() - got.astype(float)).max(), offset + wanted.nbytes
            if gap > _MICRO_STEPS.get(wanted.dtype.name, 1e-4):
                yield file.name, "CMSIS-NN", f"it is {gap:.0f} steps from the reference kernels"
                break


def on_gpu(options: argparse.Namespace, folder: Path) -> Iterator[Fault | int]:
    # The jobs go by the table alone, so that it is the table that is put to the test.
    with mock.patch.object(gpu_run, "has_gpu", return_value=False):
        fields = {"target": "litert-gpu", "runtime": RUNTIMES[-1]}
        files, refused = write_files(folder, options.wanted, **fields)
    yield len(files)
    print(f"Refused: {', '.join(refused) or 'none'}")

    def run(file: File) -> Outputs:
        return list(map(GpuSession(file.path).run, file.samples))

    for file in files:
        try:
            fault = distance(file, isolated(partial(run, file))[0])
        except ToolError as error:
            fault = str(error)
        if fault:
            yield file.name, "GPU", fault


CHECKS = {"runtimes": on_runtimes, "arm": on_arm, "cmsis-nn": on_cmsis_nn, "gpu": on_gpu}


def main() -> None:
    parser = argparse.ArgumentParser(description="Run every form on the real runtimes.")
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("programs", nargs="*")
    parser.add_argument("--match", default="*", help="a pattern such as 'CONV_2D as *'")
    options = parser.parse_intermixed_args()
    options.wanted = partial(fnmatch.fnmatch, pat=options.match)
    with tempfile.TemporaryDirectory() as folder:
        count, *faults = CHECKS[options.check](options, Path(folder))
    title = f"{len(faults)} disagreements in {count} files"
    print_table(title, ["file", "on", "fault"], cast(list[Fault], faults))
    raise SystemExit(bool(faults))


if __name__ == "__main__":
    main()
