"""Draws TensorFlow graphs with fake-quant nodes, and holds their integer files to them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from quant.api.recipe import Recipe
from quant.api.report import Report
from quant.api.requests import Quantize
from quant.backends.litert.reader import read_file
from quant.backends.litert.runtime import Session
from quant.engine import handle
from quant.ir.grid import Array

Function = Callable[[Any], Any]

MIN_EQUAL = 0.98
SHAPE = (1, 6, 6, 8)  # of every layer's input and output
FILTER_OPS = ("conv", "depthwise", "dense", "dense_transposed", "adjoint", "transposed_conv")
# These kernels have a fixed output scale, a constant or their input's, so results round twice.
FIXED_SCALE_OPS = {
    "sigmoid": tf.sigmoid,
    "tanh": tf.tanh,
    "softmax": tf.nn.softmax,
    "padded_average": partial(tf.nn.avg_pool2d, ksize=3, strides=1, padding="SAME"),
}
OTHER_OPS = ("add", "mul", "max_pool", "mean", "concat", "reshape")
ACTIVATIONS = {"linear": tf.identity, "relu": tf.nn.relu, "relu6": tf.nn.relu6}


@dataclass
class Layer:
    """Ops that end in a fake-quant node."""

    label: str
    function: Function
    rounds_twice: bool = False


@dataclass
class Match:
    """A layer's outputs beside TensorFlow's for the same inputs."""

    label: str
    steps: int
    equal: float
    rounds_twice: bool

    @property
    def is_close(self) -> bool:
        return self.steps <= 1 and (self.equal >= MIN_EQUAL or self.rounds_twice)


def fake_quant(kind: str, low: Any, high: Any, bits: int, narrow: bool, **more: Any) -> Function:
    """`kind` is the end of the op's name. Ranges that are vectors lie along the last axis."""
    ops, low, high = tf.raw_ops, np.float32(low), np.float32(high)
    common = {"num_bits": bits, "narrow_range": narrow, **more}
    if not kind.startswith("V") or kind.startswith("Vars"):
        op = getattr(ops, f"FakeQuantWithMinMax{kind}")
        ends = (float(low), float(high)) if kind == "Args" else (low, high)
        return lambda x: op(inputs=x, min=ends[0], max=ends[1], **common)
    op, common = getattr(ops, f"QuantizeAndDequantize{kind}"), {"range_given": True} | common
    if np.ndim(low):
        return lambda x: op(input=x, input_min=low, input_max=high, axis=x.shape.rank - 1, **common)
    return lambda x: op(input=x, input_min=low, input_max=high, **common)


class Drawing:
    """Draws layers. Ranges are near those that the values take, as after training."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.wide = self.random.random() < 0.15

    def pick(self, choices: Any) -> Any:
        return list(choices)[self.random.integers(len(choices))]

    def layers(self) -> list[Layer]:
        values = inputs(self.random, 8)[:, 0]
        layers = [self.rounded("input", tf.identity, values)]
        for _ in range(self.random.integers(1, 4)):
            values = layers[-1].function(values)
            op = self.pick(FILTER_OPS * 3 + OTHER_OPS + tuple(FIXED_SCALE_OPS))
            label, function = self.filtered(op) if op in FILTER_OPS else (op, self.plain(op))
            layers.append(self.rounded(label, function, values))
        return layers

    def rounded(self, label: str, function: Function, values: Any) -> Layer:
        low, high = np.percentile(function(values), [1, 99])
        spread = max(high, 0.05) - min(low, 0)
        # An end that is itself one of the values would put many others on exact ties.
        low = min(low, 0) * self.random.uniform(0.8, 1.2)
        low -= spread * self.pick([0, 0.1]) * self.random.random()
        high = max(high, 0.05) * self.random.uniform(0.8, 1.2)
        if self.random.random() < 0.3:
            low, high = -max(-low, high), max(-low, high)
        kind = self.pick(["Args", "Vars", "Vars", "V2", "V3", "V4"])
        bits = self.pick([9, 10, 12] if self.wide else [2, 3, 4, 5, 6, 7, 8, 8, 8])
        narrow, more = self.pick([False, True]), dict[str, Any]()
        if kind in ("V2", "V4"):
            more = {"signed_input": bool(low), "round_mode": self.pick(["HALF_TO_EVEN", "HALF_UP"])}
        node = fake_quant(kind, low, high, bits, narrow, **more)
        described = f"{label} -> {kind} {bits} bits{' narrow' * narrow} [{low:.3g}, {high:.3g}]"
        return Layer(described, lambda x: node(function(x)), label in FIXED_SCALE_OPS)

    def weights(self, shape: tuple[int, ...], fan_in: int) -> tuple[str, Callable[[], Any]]:
        """The output channels are on the last axis."""
        values = self.random.normal(0, fan_in**-0.5, shape) * self.random.uniform(0.5, 2, shape[-1])
        kind = self.pick(["Args", "Vars", "VarsPerChannel", "VarsPerChannel", "V2", "V3", "V4"])
        per_axis = kind == "VarsPerChannel" or (kind == "V3" and self.pick([False, True]))
        bits, narrow = self.pick([2, 3, 4, 5, 6, 7, 8, 8]), self.pick([False, True])
        rows = values.reshape(-1, shape[-1] if per_axis else 1)
        low, high = np.minimum(rows.min(axis=0), 0), np.maximum(rows.max(axis=0), 0)
        # Eight bits fit a kernel only if they are symmetric, and narrow should a channel flip.
        symmetric, narrow = bits == 8 or self.pick([False, True]), narrow or bits == 8
        if symmetric:
            low, high = -np.maximum(-low, high), np.maximum(-low, high)
        node = fake_quant(kind, low.squeeze(), high.squeeze(), bits, narrow)
        label = f"{kind} {bits} bits{' narrow' * narrow}{' per-axis' * per_axis}"
        return label, lambda: node(tf.constant(values, tf.float32))

    def filtered(self, op: str) -> tuple[str, Function]:
        depth = SHAPE[-1]
        shapes = {"conv": (3, 3, depth), "transposed_conv": (3, 3, depth), "depthwise": (3, 3)}
        shape = shapes.get(op, (depth,))
        label, weights = self.weights((*shape, depth), int(np.prod(shape)))
        bias, mean, beta = self.random.normal(0, 0.3, (3, depth)).astype(np.float32)
        gamma = self.random.uniform(0.5, 1.5, depth) * self.random.choice([-1, 1, 1], depth)
        variance = self.random.uniform(0.5, 2, depth)
        has_bias, has_norm = self.random.random(2) < [0.7, 0.4]
        activation = self.pick(ACTIVATIONS)

        def function(x: Any) -> Any:
            y = _apply(op, x, weights())
            y = tf.nn.bias_add(y, bias) if has_bias else y
            if has_norm:
                y = tf.nn.batch_normalization(
                    y, mean, np.float32(variance), beta, np.float32(gamma), 1e-3
                )
            return ACTIVATIONS[activation](y)

        return (
            f"{op} ({label}){' bias' * int(has_bias)}{' norm' * int(has_norm)} {activation}",
            function,
        )

    def plain(self, op: str) -> Function:
        functions: dict[str, Function] = {
            "add": lambda x: x + tf.transpose(x, [0, 2, 1, 3]),
            "mul": lambda x: x * tf.transpose(x, [0, 2, 1, 3]),
            "max_pool": partial(tf.nn.max_pool2d, ksize=2, strides=1, padding="SAME"),
            "mean": lambda x: tf.tile(tf.reduce_mean(x, [1], keepdims=True), [1, SHAPE[1], 1, 1]),
            "concat": lambda x: tf.concat([x[..., 3:], x[..., :3]], -1),
            "reshape": lambda x: tf.reshape(tf.transpose(x, [0, 3, 1, 2]), x.shape),
        }
        return (functions | FIXED_SCALE_OPS)[op]


def _apply(op: str, x: Any, weights: Any) -> Any:
    match op:
        case "conv":
            return tf.nn.conv2d(x, weights, 1, "SAME")
        case "depthwise":
            return tf.nn.depthwise_conv2d(x, weights[..., None], [1, 1, 1, 1], "SAME")
        case "transposed_conv":
            return tf.nn.conv2d_transpose(x, tf.transpose(weights, [0, 1, 3, 2]), x.shape, 1)
        case "adjoint":
            return tf.raw_ops.BatchMatMulV2(x=x, y=tf.transpose(weights), adj_y=True)
    rows, transposed = tf.reshape(x, [-1, SHAPE[-1]]), op == "dense_transposed"
    product = tf.matmul(
        rows, tf.transpose(weights) if transposed else weights, transpose_b=transposed
    )
    return tf.reshape(product, x.shape)


def inputs(random: np.random.Generator, count: int) -> Array:
    return random.normal(0.2, 1, (count, *SHAPE)).astype(np.float32)


def write_frozen_graph(path: Path, function: Function, shape: Any = SHAPE) -> Path:
    traced = tf.function(lambda x: function(x), autograph=False)
    graph = traced.get_concrete_function(tf.TensorSpec(shape, name="x")).graph
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path


def convert_layers(layers: list[Layer], folder: Path, **recipe: Any) -> Report:
    """Write `out.tflite`, with an output for each layer."""

    def chain(x: Any) -> list[Any]:
        return [x := layer.function(x) for layer in layers]

    model = write_frozen_graph(folder / "model.pb", chain)
    request = Quantize(
        model=str(model), output=str(folder / "out.tflite"), recipe=Recipe(**recipe), threads=1
    )
    report = handle(request, lambda stage, fraction: None)
    assert isinstance(report, Report)
    return report


def match_layers(layers: list[Layer], path: Path, report: Report, samples: int = 32) -> list[Match]:
    """Each of TensorFlow's layers gets the input that the file's layer had."""
    values = inputs(np.random.default_rng(0), samples)
    session = Session(path)
    runs = [session.run([sample]) for sample in values]
    results = [values[:, 0], *(np.concatenate(outputs) for outputs in zip(*runs, strict=True))]
    steps = [max(node.scales) for node in report.fake_quants if node.kind == "activation"]
    matches = []
    for layer, source, result, step in zip(layers, results, results[1:], steps, strict=False):
        apart = np.rint(np.abs(layer.function(tf.constant(source)).numpy() - result) / step)
        matches.append(
            Match(layer.label, int(apart.max()), (apart == 0).mean(), layer.rounds_twice)
        )
    return matches


def faults(seed: int, folder: Path) -> tuple[list[str], list[Match]]:
    """What is wrong with the file for one drawn graph."""
    layers = Drawing(seed).layers()
    report = convert_layers(layers, folder, effort="fast")
    matches = match_layers(layers, folder / "out.tflite", report)
    found = [f"{m.label}: {m.steps} steps, {m.equal:.1%} equal" for m in matches if not m.is_close]
    found += [f"{n.name} is {n.status}" for n in report.fake_quants if n.status != "kept"]
    ops = read_file(folder / "out.tflite").ops()
    found += [f"{op.kind} is float" for op in ops if op.output.is_float and op.kind != "DEQUANTIZE"]
    return found, matches
