"""Beside onnx2tf: `python -m benchmarks.onnx.peer FOLDER ONNX2TF [NAME...]`.

FOLDER is that of `benchmarks.onnx.published`, and ONNX2TF the command in an environment of its own.
Both tools get the same calibration samples, and both files take their images channels-last.
"""

from __future__ import annotations

import argparse
import json
import pickle
import shutil
import sys
import tempfile
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks import processes
from benchmarks.audit.program import Array, Program
from benchmarks.onnx.catalogue import Original
from benchmarks.onnx.published import prepared
from quant.api.recipe import Recipe
from quant.backends.litert.runtime import Session, running
from quant.importers import load
from quant.passes.canonicalize import canonicalize

MODELS = ("fingertip_unet", "mobilenet_v2", "ocr_detector")
BACKENDS = ("flatbuffer_direct", "tf_converter")  # only the first that succeeds is timed
JUDGED_SAMPLES, TIMED_RUNS = 10, 15
COLUMNS = "model | s | peer's | error | peer's | float ms | peer's"


@dataclass
class Figures:
    seconds: float
    error: float  # root mean square, over that of onnxruntime's output
    float_ms: float = 0.0


def _error(file: Path, images: Array, wanted: Array) -> float:
    """In whichever order of axes suits the file's output best."""
    program = Program(file.read_bytes())
    found = np.stack([program(image)[0] for image in images])
    orders = ((0, *order) for order in permutations(range(1, found.ndim)))
    readings = [found.transpose(order).reshape(wanted.shape) for order in orders]
    return float(min(np.linalg.norm(one - wanted) for one in readings) / np.linalg.norm(wanted))


def compared(folder: Path, onnx2tf: Path, scratch: Path) -> tuple[Figures, Figures]:
    model, data = folder / "model.onnx", folder / "calibration.npz"
    ((name, calibration),) = np.load(data).items()
    fresh = pickle.loads((folder / "fresh.pickle").read_bytes())[0].fresh[:JUDGED_SAMPLES]
    original = Original(model.read_bytes())
    wanted = np.stack([original(*sample)[0] for sample in fresh])
    images = np.stack([np.moveaxis(image, 0, -1)[None] for (image,) in fresh]).astype(np.float32)

    recipe, ours = scratch / "recipe.json", scratch / "ours.tflite"
    recipe.write_text(json.dumps({"scheme": "w8a8", "io": "int8", "layout": "channels-last"}))
    command = [processes.FEWBITS, "quantize", model, "--data", data, "--recipe", recipe, "-o", ours]
    our_cost = processes.run(command, fine=(0, 3))

    np.save(scratch / "data.npy", np.moveaxis(calibration[:, 0], 1, -1))
    shape = f"{name}:{','.join(map(str, calibration.shape[1:]))}"
    options = ["-o", scratch, "-ois", shape, "-oiqt", "-cind", name, scratch / "data.npy", 0, 1]
    memory = folder / "peer_backend.txt"  # so that a later run skips the one that failed
    for backend in [memory.read_text()] if memory.exists() else BACKENDS:
        try:
            copy = shutil.copy(model, scratch)  # it writes over its input
            their_cost = processes.run([onnx2tf, "-i", copy, "-tb", backend, *options])
            their_error = _error(scratch / "model_full_integer_quant.tflite", images, wanted)
        except (processes.Failure, RuntimeError, FileNotFoundError) as failure:
            print(f"{folder.name}: {backend} gave no file that runs: {failure}", file=sys.stderr)
        else:
            memory.write_text(backend)
            break
    else:
        raise processes.Failure("neither of its backends gave a file that runs")
    figures = (
        Figures(our_cost.seconds, _error(ours, images, wanted)),
        Figures(their_cost.seconds, their_error),
    )

    turned = Recipe(layout="channels-last")
    graph = canonicalize(load(model, turned, data=data).model, turned)[0]
    with running(graph, 0) as runner:
        sessions = Session(runner.path), Session(scratch / "model_float32.tflite")
        for session in sessions * TIMED_RUNS:
            session.run([images[0]])
    for figure, session in zip(figures, sessions, strict=True):
        figure.float_ms = 1000 * session.fastest
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("onnx2tf", type=Path)
    parser.add_argument("names", nargs="*", default=MODELS)
    arguments, ratios = parser.parse_args(), []
    print(f"| {COLUMNS} |")
    for name in arguments.names:
        try:
            with tempfile.TemporaryDirectory() as scratch:
                folder = prepared(arguments.folder.resolve(), name)
                ours, theirs = compared(folder, arguments.onnx2tf, Path(scratch))
        except processes.Failure as failure:
            print(f"| {name} | no result: {failure} |", flush=True)
            continue
        pairs = list(zip(vars(ours).values(), vars(theirs).values(), strict=True))
        ratios.append([peer / own for own, peer in pairs])
        print(f"| {name} |", *(f"{own:.3g} | {peer:.3g} |" for own, peer in pairs), flush=True)
    means = (geometric_mean(column) for column in zip(*ratios, strict=True))
    print("The peer's time, error and float latency over ours:", *(f"{m:.2f}" for m in means))


if __name__ == "__main__":
    main()
