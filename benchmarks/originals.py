"""Quantizes models from the formats that they were trained in.

    python -m benchmarks.originals CORPUS WORK [--part corpus tfmot speed] [--samples N]

WORK holds the cases that benchmarks.cases prepared.

corpus  Each case's `original` beside its model.tflite: the two results must be within 1 dB.
tfmot   The corpus's MobileNetV2, made quantization-aware, beside TensorFlow's conversion of it.
speed   That model through a warm service, from upload to download, beside a TensorFlow script.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Case, prepared_cases, score
from benchmarks.processes import run
from benchmarks.runtime import Runner, float_ops, sqnr_db
from benchmarks.tools import run_command, serving
from fewbits import Client

PARTS = ("corpus", "tfmot", "speed")
RECIPE = {"scheme": "w8a8", "effort": "fast"}
TENSORFLOW_SCRIPT = """
import pathlib, sys
import tensorflow as tf, tensorflow_model_optimization as tfmot, tf_keras
with tfmot.quantization.keras.quantize_scope():
    model = tf_keras.models.load_model(sys.argv[1], compile=False)
converter = tf.lite.TFLiteConverter.from_keras_model(model)
converter.optimizations = [tf.lite.Optimize.DEFAULT]
pathlib.Path(sys.argv[2]).write_bytes(converter.convert())
"""


def compare_originals(corpus: Path, work: Path, scratch: Path) -> bool:
    """A case with no data is quantized with `dynamic`, and judged by its report."""
    cases, gaps = {case.name: case for case in prepared_cases(work)}, []
    print("| model | format | from the original, dB | from model.tflite, dB |\n|---|---|---|---|")
    for path in sorted(corpus.glob("*/case.json")):
        about = json.loads(path.read_text())
        case = cases.get(about["name"])
        original = path.parent / about.get("original", "none")
        if not original.exists() or (about["data"] and not case):
            continue
        figures, output = [], scratch / "result.tflite"
        for model in (original, path.with_name("model.tflite")):
            data, recipe = (case.calibration, RECIPE) if case else (None, {"scheme": "dynamic"})
            _, report = run_command(model, data, recipe, output)
            figures.append(score(case, output).sqnr_db if case else report["sqnr_db"])
        gaps.append(abs(figures[0] - figures[1]))
        print(f"| {about['name']} | {about['original']} | {figures[0]:.2f} | {figures[1]:.2f} |")
    return max(gaps) <= 1


def write_aware_model(original: Path, case: Case, path: Path) -> Any:
    """Rebuild a Keras 3 model in Keras 2, which tfmot needs, and let its ranges see some data."""
    import keras
    import tensorflow_model_optimization as tfmot
    import tf_keras

    source = keras.saving.load_model(original, compile=False)
    tensors = {source.input.name: tf_keras.Input(source.input.shape[1:], name=source.input.name)}
    for layer in source.layers[1:]:
        config = layer.get_config()
        dropped = ("dtype", "quantization_config", "synchronized", "renorm_clipping")
        settings = {k: v for k, v in config.items() if k not in dropped and "initializer" not in k}
        twin = getattr(tf_keras.layers, type(layer).__name__)(**settings)
        inputs = keras.tree.map_structure(lambda tensor: tensors[tensor.name], layer.input)
        tensors[layer.output.name] = twin(inputs)
        twin.set_weights(layer.get_weights())
    network = tf_keras.Model(tensors[source.input.name], tensors[source.output.name])
    aware = tfmot.quantization.keras.quantize_model(network)
    for batch in np.split(_images(case, case.calibration, 32), 2):
        aware(batch, training=True)
    aware.save(path)
    return aware


def _images(case: Case, split: Path, count: int) -> Any:
    with np.load(split) as arrays:
        return arrays[case.runner.inputs[0]["key"]][:count]


def compare_agreement(aware: Any, images: Any, files: dict[str, Path]) -> bool:
    expected, figures = aware.predict(images, batch_size=16, verbose=0), []
    print("| converter | SQNR to Keras, dB | top-1 agreement | float ops |\n|---|---|---|---|")
    for name, path in files.items():
        (found,) = Runner(path).run_all([image] for image in images)
        same = np.mean(found.argmax(-1) == expected.argmax(-1))
        figures.append(sqnr_db(expected, found))
        print(f"| {name} | {figures[-1]:.2f} | {same:.3f} | {len(float_ops(path))} |")
    return figures[0] >= figures[1] - 0.05 and not float_ops(files["fewbits"])


def service_seconds(model: Path, warming: Path, output: Path) -> float:
    """The first model only waits for TensorFlow's import. The second is new to the service."""
    with serving(warm_tensorflow=True) as server, Client(server.url) as client:
        client.quantize(warming)
        start = time.perf_counter()
        client.quantize(model, output=output)
        return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--part", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--samples", type=int, default=800, help="on which to measure agreement")
    arguments = parser.parse_args()
    corpus, met = arguments.corpus.resolve(), {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if "corpus" in arguments.part:
            met["corpus"] = compare_originals(corpus, arguments.work, scratch)
        if {"tfmot", "speed"} & set(arguments.part):
            (case,) = prepared_cases(arguments.work, ["mobilenet_v2"])
            model, ours, theirs = (
                scratch / n for n in ("aware.h5", "ours.tflite", "theirs.tflite")
            )
            aware = write_aware_model(corpus / case.name / case.about["original"], case, model)
            script = run([sys.executable, "-c", TENSORFLOW_SCRIPT, model, theirs])
        if "tfmot" in arguments.part:
            command, _ = run_command(model, None, {}, ours)
            images = _images(case, case.eval, arguments.samples)
            met["tfmot"] = compare_agreement(aware, images, {"fewbits": ours, "TensorFlow": theirs})
            print(f"command: {command.seconds:.1f} s; TensorFlow script: {script.seconds:.1f} s")
        if "speed" in arguments.part:
            seconds = service_seconds(model, corpus / "ad01" / "model.h5", ours)
            print(f"warm service: {seconds:.1f} s; TensorFlow script: {script.seconds:.1f} s")
            met["speed"] = seconds < script.seconds / 2
    print(*(f"{part}: {'met' if is_met else 'MISSED'}" for part, is_met in met.items()), sep="\n")
    return int(not all(met.values()))


if __name__ == "__main__":
    sys.exit(main())
