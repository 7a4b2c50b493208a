"""Runs every .tflite of a folder on the runtime of whichever Python starts this file.

    PYTHON benchmarks/forms/run_files.py FOLDER KERNELS ANSWER

It imports nothing of fewbits, so an environment needs only the runtime. NAME.npz holds the inputs
of NAME.tflite, with samples along axis 0. ANSWER gets a pickle: for each name, the outputs' bytes
for each sample, or else the error.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import pickle
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

MODULES = {
    "ai_edge_litert": "ai_edge_litert.interpreter",
    "tflite_runtime": "tflite_runtime.interpreter",
    "tensorflow": "tensorflow.lite.python.interpreter",
}
RESOLVERS = {"xnnpack": "AUTO", "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES"}


def on_cpu(runtime: Any, path: Path, kernels: str) -> list[list[bytes]]:
    resolver = getattr(runtime.OpResolverType, RESOLVERS[kernels])
    interpreter = runtime.Interpreter(
        str(path), num_threads=1, experimental_op_resolver_type=resolver
    )
    interpreter.allocate_tensors()
    results = []
    for sample in zip(*np.load(path.with_suffix(".npz")).values(), strict=True):
        for end, values in zip(interpreter.get_input_details(), sample, strict=True):
            interpreter.set_tensor(end["index"], values)
        interpreter.invoke()
        ends = interpreter.get_output_details()
        results.append([interpreter.get_tensor(end["index"]).tobytes() for end in ends])
    return results


def forked(runtime: Any, path: Path, kernels: str) -> list[list[bytes]] | str:
    """An old runtime may abort on a form that it does not know."""
    with tempfile.TemporaryFile() as answer:
        if (pid := os.fork()) == 0:
            try:
                pickle.dump(on_cpu(runtime, path, kernels), answer)
            except (RuntimeError, ValueError) as error:
                pickle.dump(" ".join(str(error).split()), answer)
            answer.flush()
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            return f"it ended with status {status}"
        answer.seek(0)
        return pickle.load(answer)  # type: ignore[no-any-return]


def main() -> None:
    folder, kernels, answer = sys.argv[1:]
    runtime = importlib.import_module(MODULES[next(filter(importlib.util.find_spec, MODULES))])
    paths = sorted(Path(folder).glob("*.tflite"))
    results = {path.stem: forked(runtime, path, kernels) for path in paths}
    Path(answer).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main()
