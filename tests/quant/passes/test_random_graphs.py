"""Seeded graphs of ops in any order. Set FEWBITS_GRAPHS for a longer run."""

import os

import numpy as np
import pytest

from quant.api.recipe import parse_recipe
from quant.ir.options import Concatenation, Pool2D
from quant.passes.canonicalize import canonicalize
from testkit.builder import Builder
from testkit.jobs import KERNELS, convert, run, sqnr_db

SEEDS = range(int(os.environ.get("FEWBITS_GRAPHS", "40")))
UNARY = [
    "RELU",
    "RELU6",
    "RELU_N1_TO_1",
    "TANH",
    "LOGISTIC",
    "HARD_SWISH",
    "ELU",
    "ABS",
    "NEG",
    "SIN",
]


def grow(net, x, earlier):
    """One more op or block on an image."""
    random, (_, height, width, depth) = net.random, x.shape
    activation = str(random.choice(["NONE", "NONE", "RELU", "RELU6"]))
    alike = [tensor for tensor in earlier if tensor.shape[:3] == x.shape[:3]]
    other = alike[random.integers(len(alike))]
    match random.integers(12):
        case 0 | 1:
            size, stride = random.choice([1, 3]), random.choice([1, 1, 2])
            return net.conv(x, int(random.integers(2, 9)), int(size), int(stride), activation)
        case 2:
            return net.depthwise(x, activation=activation)
        case 3:
            return net.dense(x, int(random.integers(2, 9)), activation)
        case 4 | 5:
            return net.op(str(random.choice(UNARY)), [x])
        case 6 if other.shape == x.shape and other is not x:
            return net.binary(str(random.choice(["ADD", "SUB", "MUL"])), x, other)
        case 7:
            shape = (*x.shape[:3], depth + other.shape[3])
            return net.op("CONCATENATION", [x, other], shape, Concatenation(axis=3))
        case 8:
            padding = "SAME" if random.integers(2) or min(height, width) < 2 else "VALID"
            opts = Pool2D(padding=padding, stride_h=1, stride_w=1, filter_height=2, filter_width=2)
            kind = str(random.choice(["MAX_POOL_2D", "AVERAGE_POOL_2D"]))
            return net.op(kind, [x], None, opts)
        case 9:
            return net.op("TRANSPOSE", [x, [0, 2, 1, 3]], (1, width, height, depth))
        case 10:
            amounts = [[0, 0], [1, 1], [0, 1], [0, 0]]
            return net.op("PAD", [x, amounts], (1, height + 2, width + 1, depth))
    operand = net.constant(
        random.choice([-2, 1 / 6, 3]) if random.integers(2) else random.uniform(0.5, 2, depth)
    )
    return net.binary(str(random.choice(["ADD", "MUL"])), x, operand)


def random_model(seed):
    net = Builder(seed)
    tensors = [net.input([1, 8, 8, 4])]
    for _ in range(net.random.integers(3, 10)):
        source = (
            tensors[-1] if net.random.integers(4) else tensors[net.random.integers(len(tensors))]
        )
        tensors.append(grow(net, source, tensors))
    read = {tensor for op in net.ops for tensor in op.operands}
    return net.model(*(t for t in tensors[1:] if t not in read or not net.random.integers(6)))


@pytest.mark.parametrize("seed", SEEDS)
def test_any_graph_in_any_mix_of_schemes(seed, tmp_path):
    model, random = random_model(seed), np.random.default_rng(seed)
    schemes = ["w8a8", "w8a16", "dynamic", "weight-only", "float16", "float32"]
    kinds = sorted({op.layer[1] for op in canonicalize(model, parse_recipe({}))[0].ops()})
    recipe = {
        "scheme": str(random.choice(schemes[:2])),
        "io": str(random.choice(["float32", "int8", "uint8", "int16"])),
        "overrides": [
            {"op": k, "scheme": str(random.choice(schemes))} for k in kinds if random.random() < 0.2
        ],
        "effort": "fast" if seed % 4 else "balanced",
    }
    result = convert(tmp_path, model, **recipe)
    assert result.sqnr_db() > 15
    reported = min(output.sqnr_db for output in result.report.outputs)
    measured = sqnr_db(
        run(result.source, result.data), run(result.content, result.data, KERNELS[0])
    )
    assert min(reported, 90) == pytest.approx(min(measured, 90), abs=0.5)
