"""Builds cases of other architectures from Hugging Face weights, on the corpus's data.

    python -m benchmarks.unseen CORPUS WORK

They show whether the methods carry over, so keep them out of any tuning.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from benchmarks.cases import Case, prepare
from quant.ir.grid import Array

Weights = dict[str, Array]
IMAGENET_SCALING = {"scale": 1 / 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
PATCH, VIT_PIXELS, TOKENS = 14, 224, 64
SENTIMENTS = {"a wonderful and moving film": 1, "a dull and terrible mess": 0}


def dense(weights: Weights, x: Any, name: str) -> Any:
    return tf.matmul(x, weights[f"{name}.weight"], transpose_b=True) + weights[f"{name}.bias"]


def layer_norm(weights: Weights, x: Any, name: str, epsilon: float) -> Any:
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    unit = (x - mean) * tf.math.rsqrt(variance + epsilon)
    return unit * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def attention(
    weights: Weights, x: Any, names: list[str], bias: Any = None, memory: Any = None
) -> Any:
    """`names` are the query's, the key's, the value's and the output's. A head is 64 wide."""
    memory = x if memory is None else memory
    query, key, value = (
        tf.transpose(tf.reshape(dense(weights, y, name), [1, y.shape[1], -1, 64]), [0, 2, 1, 3])
        for y, name in zip((x, memory, memory), names, strict=False)
    )
    scores = tf.matmul(query, key, transpose_b=True) / 8
    context = tf.matmul(tf.nn.softmax(scores if bias is None else scores + bias), value)
    return dense(weights, tf.reshape(tf.transpose(context, [0, 2, 1, 3]), x.shape), names[3])


def resnet18(weights: Weights, image: Any) -> Any:
    def padded(x: Any, margin: int) -> Any:
        return tf.pad(x, [[0, 0], [margin] * 2, [margin] * 2, [0, 0]]) if margin else x

    def conv(x: Any, name: str, norm: str, stride: int = 1) -> Any:
        gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        kernel = weights[f"{name}.weight"].transpose(2, 3, 1, 0) * gain
        if stride == 1:
            x = tf.nn.conv2d(x, kernel, 1, "SAME")
        else:  # PyTorch pads both sides alike, and SAME would not
            x = tf.nn.conv2d(padded(x, len(kernel) // 2), kernel, stride, "VALID")
        return x + (weights[f"{norm}.bias"] - gain * weights[f"{norm}.running_mean"])

    x = tf.nn.max_pool2d(padded(tf.nn.relu(conv(image, "conv1", "bn1", 2)), 1), 3, 2, "VALID")
    for name in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
        shrinks = f"{name}.downsample.0.weight" in weights
        inner = tf.nn.relu(conv(x, f"{name}.conv1", f"{name}.bn1", 2 if shrinks else 1))
        skip = conv(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if shrinks else x
        x = tf.nn.relu(conv(inner, f"{name}.conv2", f"{name}.bn2") + skip)
    return dense(weights, tf.reduce_mean(x, [1, 2]), "fc")


def dinov2_small(weights: Weights, image: Any) -> Any:
    norm, side = partial(layer_norm, weights, epsilon=1e-6), VIT_PIXELS // PATCH
    positions = weights["embeddings.position_embeddings"]
    with tf.init_scope():  # it was trained on a grid of 37 x 37 patches
        grid = tf.image.resize(positions[:, 1:].reshape(1, 37, 37, -1), [side, side], "bicubic")
    kernel = weights["embeddings.patch_embeddings.projection.weight"].transpose(2, 3, 1, 0)
    x = tf.nn.conv2d(image, kernel, PATCH, "VALID")
    x += weights["embeddings.patch_embeddings.projection.bias"]
    x = tf.concat([weights["embeddings.cls_token"], tf.reshape(x, [1, side * side, -1])], 1)
    x += np.concatenate([positions[:, :1], grid.numpy().reshape(1, side * side, -1)], 1)
    for name in (f"encoder.layer.{index}" for index in range(12)):
        parts = ("attention.query", "attention.key", "attention.value", "output.dense")
        names = [f"{name}.attention.{part}" for part in parts]
        mixed = attention(weights, norm(x, f"{name}.norm1"), names)
        x += mixed * weights[f"{name}.layer_scale1.lambda1"]
        hidden = tf.nn.gelu(dense(weights, norm(x, f"{name}.norm2"), f"{name}.mlp.fc1"))
        x += dense(weights, hidden, f"{name}.mlp.fc2") * weights[f"{name}.layer_scale2.lambda1"]
    return norm(x[:, 0], "layernorm")


def distilbert(weights: Weights, input_ids: Any, attention_mask: Any) -> Any:
    weights = {name.removeprefix("distilbert."): values for name, values in weights.items()}
    norm = partial(layer_norm, weights, epsilon=1e-12)
    bias = tf.reshape((1 - tf.cast(attention_mask, tf.float32)) * -1e9, [1, 1, 1, TOKENS])
    x = tf.gather(weights["embeddings.word_embeddings.weight"], input_ids)
    x = norm(x + weights["embeddings.position_embeddings.weight"][:TOKENS], "embeddings.LayerNorm")
    for name in (f"transformer.layer.{index}" for index in range(6)):
        names = [f"{name}.attention.{part}_lin" for part in ("q", "k", "v", "out")]
        x = norm(x + attention(weights, x, names, bias), f"{name}.sa_layer_norm")
        hidden = tf.nn.gelu(dense(weights, x, f"{name}.ffn.lin1"))
        x = norm(x + dense(weights, hidden, f"{name}.ffn.lin2"), f"{name}.output_layer_norm")
    return dense(weights, tf.nn.relu(dense(weights, x[:, 0], "pre_classifier")), "classifier")


@dataclass(frozen=True)
class Plan:
    """`least` is a float metric that a network which is wired wrongly would not reach."""

    repository: str
    network: Callable[..., Any]
    task: str
    inputs: dict[str, tuple[str, list[int], Any]]  # by name: the data's key, the shape, the type
    data: dict[str, Any]
    preprocessing: dict[str, Any]
    metric: str | None = None
    least: float = 0


PLANS = {
    "resnet18": Plan(
        "timm/resnet18.a1_in1k",
        resnet18,
        "image classification",
        {"image": ("x", [1, 224, 224, 3], tf.float32)},
        {"set": "imagenet", "calibration": 200, "eval": 400},
        IMAGENET_SCALING,
        "top-1 accuracy",
        0.68,
    ),
    "dinov2_small": Plan(
        "facebook/dinov2-small",
        dinov2_small,
        "image embedding",
        {"image": ("x", [1, VIT_PIXELS, VIT_PIXELS, 3], tf.float32)},
        {"set": "cifar10", "calibration": 64, "eval": 150},
        IMAGENET_SCALING | {"size": VIT_PIXELS},
        "nearest-neighbour accuracy",
        0.6,
    ),
    "distilbert_sst2": Plan(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        distilbert,
        "sentiment classification",
        {key: (key, [1, TOKENS], tf.int32) for key in ("input_ids", "attention_mask")},
        {"set": "stsb", "calibration": 128, "eval": 200},
        {},
    ),
}


def build(name: str, plan: Plan, corpus: Path, work: Path) -> None:
    weights = load_file(hf_hub_download(plan.repository, "model.safetensors"))
    specs = [tf.TensorSpec(shape, dtype, key) for key, (_, shape, dtype) in plan.inputs.items()]
    function = tf.function(lambda *inputs: plan.network(weights, *inputs), autograph=False)
    concrete = function.get_concrete_function(*specs)
    about = {
        "name": name,
        "task": plan.task,
        "inputs": [{"name": key, "data_key": stored} for key, (stored, *_) in plan.inputs.items()],
        "data": plan.data,
        "preprocessing": plan.preprocessing,
        "float_metric": plan.metric and {"name": plan.metric},
        "source": f"Hugging Face {plan.repository}",
    }
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.tflite")
        model.write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([concrete]).convert())
        case = prepare(about, model, corpus, work)
    metric = case.metric(case.float_outputs)
    if not (_knows_sentiments(case, plan) if metric is None else metric >= plan.least):
        raise SystemExit(f"The float model of {name} does not do its task.")


def _knows_sentiments(case: Case, plan: Plan) -> bool:
    """The corpus's sentences have no sentiment labels, so plain phrases stand in."""
    words = Path(hf_hub_download(plan.repository, "vocab.txt")).read_text("utf-8").split("\n")
    for phrase, sentiment in SENTIMENTS.items():
        ids = np.array([words.index(word) for word in ("[CLS]", *phrase.split(), "[SEP]")])
        ids = np.pad(ids, (0, TOKENS - len(ids)))
        sample = [ids if end["key"] == "input_ids" else ids > 0 for end in case.runner.inputs]
        logits = case.runner.run(sample)[0][0]
        print(f"{case.name}: logits of {phrase!r} are {logits}")
        if logits[sentiment] < logits[1 - sentiment] + 4:
            return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description="Build cases from Hugging Face weights.")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--case", nargs="+", choices=list(PLANS), default=list(PLANS))
    options = parser.parse_args()
    for name in options.case:
        build(name, PLANS[name], options.corpus, options.work)


if __name__ == "__main__":
    main()
