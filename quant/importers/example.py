"""A small quantization-aware model and its data, made in code, for a first try."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from quant.api.recipe import Recipe
from quant.backends.litert.writer import write
from quant.importers import load, warm_up
from quant.ir.grid import Array

_SIZE = 16
_CLASSES = 4
_BATCH = 32
_STEPS = 150


def write_example(folder: Path) -> list[Path]:
    """Train a network to tell the direction of noisy stripes, in float and then with fake-quant."""
    warm_up()
    import tensorflow_model_optimization as tfmot
    import tf_keras

    folder.mkdir(parents=True, exist_ok=True)
    names = ("qat_model.h5", "model.tflite", "model.onnx", "data.npz", "eval.npz")
    qat_path, float_path, onnx_path, *data_paths = paths = [folder / name for name in names]
    random = np.random.default_rng(0)
    tf_keras.utils.set_random_seed(0)
    layers = tf_keras.layers
    network = tf_keras.Sequential(
        [
            tf_keras.Input((_SIZE, _SIZE, 1), name="x"),
            layers.Conv2D(16, 3, strides=2, activation="relu", name="conv"),
            layers.DepthwiseConv2D(3, activation="relu", name="depthwise"),
            layers.Conv2D(32, 1, activation="relu", name="pointwise"),
            layers.GlobalAveragePooling2D(name="pool"),
            layers.Dense(_CLASSES, name="logits"),
        ],
        name="stripes",
    )
    _train(network, random, 0.01)
    _save(network, qat_path)
    with float_path.open("wb") as file:
        write(load(qat_path, Recipe()).model, file)
    onnx_path.write_bytes(_as_onnx(network.get_weights()))

    aware = tfmot.quantization.keras.quantize_model(network)
    _train(aware, random, 0.002)
    _save(aware, qat_path)
    for path in data_paths:
        images, labels = _stripes(random, 200)
        np.savez(path, x=images, labels=labels)
    return paths


def _as_onnx(weights: list[Array]) -> bytes:
    """The same network with channels first, as PyTorch would export it."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17], producer_name: "fewbits">
        stripes (float[batch, 1, {_SIZE}, {_SIZE}] x) => (float[batch, {_CLASSES}] logits) {{
            conv_sum = Conv<strides = [2, 2]>(x, w0, w1)
            conv = Relu(conv_sum)
            depthwise_sum = Conv<group = 16>(conv, w2, w3)
            depthwise = Relu(depthwise_sum)
            pointwise_sum = Conv(depthwise, w4, w5)
            pointwise = Relu(pointwise_sum)
            pool = GlobalAveragePool(pointwise)
            flat = Flatten(pool)
            logits = Gemm(flat, w6, w7)
        }}
    """)
    axes = {0: (3, 2, 0, 1), 2: (2, 3, 0, 1), 4: (3, 2, 0, 1)}  # Keras ends filters with channels
    for place, values in enumerate(weights):
        moved = values.transpose(axes[place]) if place in axes else values
        model.graph.initializer.append(onnx.numpy_helper.from_array(moved, f"w{place}"))
    return bytes(model.SerializeToString())


def _stripes(random: np.random.Generator, count: int) -> tuple[Array, Array]:
    labels = random.integers(_CLASSES, size=count)
    angle = (labels * np.pi / _CLASSES)[:, None, None]
    rows, columns = np.mgrid[:_SIZE, :_SIZE]
    frequency, phase = random.uniform([0.8, 0], [1.6, 2 * np.pi], (count, 1, 1, 2)).transpose(
        3, 0, 1, 2
    )
    waves = np.sin(frequency * (rows * np.cos(angle) + columns * np.sin(angle)) + phase)
    images = waves + random.normal(0, 0.5, waves.shape)
    return images[..., None].astype(np.float32), labels


def _train(model: Any, random: np.random.Generator, rate: float) -> None:
    import tf_keras

    loss = tf_keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tf_keras.optimizers.legacy.Adam(rate), loss)
    model.fit(*_stripes(random, _BATCH * _STEPS), batch_size=_BATCH, shuffle=False, verbose=0)


def _save(model: Any, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):  # Keras calls this format legacy
        model.save(path, include_optimizer=False)
