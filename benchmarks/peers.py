"""One job of another tool, as the process that is timed. Each imports only what it needs.

    python -m benchmarks.peers TOOL SCHEME MODEL DATA OUTPUT KEY...

The keys name the arrays of DATA in the order of the model's inputs.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

SCHEMES = {
    "tensorflow": ("w8a8",),
    "litert-quantizer": ("w8a8", "w4a8", "w8a16", "dynamic", "weight-only"),
}
THREADS = len(os.sched_getaffinity(0))

Sample = dict[str, Any]


def tensorflow(scheme: str, model: Path, samples: list[Sample], output: Path) -> None:
    """Its converter's own two steps, since it has no public way in from a .tflite file."""
    from tensorflow.lite.python.convert import mlir_quantize
    from tensorflow.lite.python.optimize.calibrator import Calibrator

    calibrator = Calibrator(model.read_bytes())
    calibrated = calibrator.calibrate(lambda: (list(sample.values()) for sample in samples))
    output.write_bytes(mlir_quantize(calibrated))


def litert_quantizer(scheme: str, model: Path, samples: list[Sample], output: Path) -> None:
    """With its fastest calibration, the profiler mode."""
    from litert_quantizer import calibrator, qtyping, quantizer, recipe

    recipes = {
        "w8a16": recipe.static_wi8_ai16,
        "dynamic": recipe.dynamic_wi8_afp32,
        "weight-only": recipe.weight_only_wi8_afp32,
    }
    tool = quantizer.Quantizer(str(model), recipes.get(scheme, recipe.static_wi8_ai8)())
    if scheme == "w4a8":
        for op in (qtyping.TFLOperationName.CONV_2D, qtyping.TFLOperationName.FULLY_CONNECTED):
            tool.add_static_config(".*", op, activation_num_bits=8, weight_num_bits=4)
    ranges = None
    if tool.need_calibration:
        mode = calibrator.CalibrationMode.CALIBRATION_PROFILER_BASED
        ranges = tool.calibrate({"serving_default": samples}, num_threads=THREADS, mode=mode)
    output.write_bytes(tool.quantize(ranges).quantized_model)


def floor(scheme: str, model: Path, samples: list[Sample], output: Path) -> None:
    """The least that any calibration does: one float run on each sample."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(model), num_threads=THREADS)
    interpreter.allocate_tensors()
    indices = [end["index"] for end in interpreter.get_input_details()]
    for sample in samples:
        for index, values in zip(indices, sample.values(), strict=True):
            interpreter.set_tensor(index, values)
        interpreter.invoke()


def main() -> None:
    tool, scheme, model, data, output, *keys = sys.argv[1:]
    with np.load(data) as file:
        arrays = [file[key][:, None] for key in keys]
    samples = [dict(zip(keys, values, strict=True)) for values in zip(*arrays, strict=True)]
    tools = {"tensorflow": tensorflow, "litert-quantizer": litert_quantizer, "floor": floor}
    tools[tool](scheme, Path(model), samples, Path(output))


if __name__ == "__main__":
    main()
