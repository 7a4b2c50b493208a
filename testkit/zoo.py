"""A small float model for every op. An input's name tells which values it takes."""

import numpy as np

from quant.ir.graph import Tensor
from quant.ir.options import BatchMatMul, Conv2D, Conv3D, Gather, IndexType, Split, Unpack
from quant.ops.registry import OPS
from testkit.builder import Builder

IMAGE = (1, 6, 6, 8)


def simple(kind, *operands, shape=None, dtype="float32", name="x", source=IMAGE, **fields):
    """The op on one input and on constants."""

    def build(net):
        inputs = [net.input(source, name), *(o(net) if callable(o) else o for o in operands)]
        options = OPS[kind].options
        return net.op(kind, inputs, shape, options and options(**fields), dtype)

    return build


def second(name="y", shape=IMAGE, dtype="float32"):
    return lambda net: net.input(shape, name, dtype)


def several(kind, inputs, shapes, opts=None, dtypes=("float32", "float32")):
    def build(net):
        net.op(kind, inputs(net), shapes[0], opts)
        pairs = enumerate(zip(shapes, dtypes, strict=True))
        net.ops[-1].outputs = [Tensor(f"part{i}", shape, dtype) for i, (shape, dtype) in pairs]
        return [tensor for tensor in net.ops[-1].outputs if tensor.is_float]

    return build


def select(kind):
    def build(net):
        inputs = [net.input(IMAGE, "mask", "bool"), net.input(IMAGE), net.input(IMAGE, "y")]
        return net.op(kind, inputs)

    return build


def pool(kind):
    window = {"filter_height": 3, "filter_width": 3, "stride_h": 1, "stride_w": 1}
    return simple(kind, padding="SAME", **window)


def reduction(kind):
    return simple(kind, [1, 2], shape=(1, 8))


def transposed_conv(net):
    inputs = [[1, 12, 12, 4], net.weights(4, 3, 3, 8), net.input(IMAGE), net.weights(4)]
    opts = Conv2D(padding="SAME", stride_h=2, stride_w=2)
    return net.op("TRANSPOSE_CONV", inputs, (1, 12, 12, 4), opts)


def volume_conv(padding, stride, dilation, shape):
    def build(net):
        opts = Conv3D(padding=padding, stride_d=stride, stride_w=2, dilation_d=dilation)
        inputs = [net.input((2, 7, 5, 6, 3)), net.weights(3, 2, 3, 3, 4), net.weights(4)]
        return net.op("CONV_3D", inputs, shape, opts)

    return build


def lookup(kind):
    def build(net):
        ids, table = net.input([6], "ids", "int32"), net.weights(10, 64)
        if kind == "GATHER":
            return net.op(kind, [table, ids], (6, 64), Gather())
        return net.op(kind, [ids, table], (6, 64))

    return build


def quotient(divisor):
    return lambda net: net.binary(
        "DIV", net.input(IMAGE), divisor(net, net.input(IMAGE, "positive"))
    )


def _weights(*shape):
    return lambda net: net.weights(*shape)


def _number(value):
    return lambda net: net.constant(value)


_PADDING, _PADDED = [[0, 0], [1, 2], [2, 1], [0, 0]], (1, 9, 9, 8)
_HALVES = [(1, 6, 6, 4)] * 2
_UNARY = "ABS EXP RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 ELU HARD_SWISH LOGISTIC TANH LOG_SOFTMAX"
COMPARISONS = ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]

WEIGHTED = {
    "CONV_2D": lambda net: net.conv(net.input(IMAGE), 6),
    "DEPTHWISE_CONV_2D": lambda net: net.depthwise(net.input(IMAGE)),
    "FULLY_CONNECTED": lambda net: net.dense(net.input([3, 64]), 10),
    "TRANSPOSE_CONV": transposed_conv,
    "BATCH_MATMUL": simple("BATCH_MATMUL", _weights(2, 32, 6), shape=(2, 5, 6), source=(2, 5, 32)),
    "EMBEDDING_LOOKUP": lookup("EMBEDDING_LOOKUP"),
}

# One for each op with an integer kernel.
RULED = {
    **WEIGHTED,
    **{kind: simple(kind) for kind in _UNARY.split()},
    **{kind: simple(kind) for kind in ("SIN", "COS")},
    **{kind: simple(kind, name="positive") for kind in ("LOG", "SQRT", "RSQRT")},
    **{kind: simple(kind, second()) for kind in ("ADD", "SUB", "MUL")},
    **{kind: simple(kind, second()) for kind in ("SQUARED_DIFFERENCE", "MAXIMUM", "MINIMUM")},
    **{kind: reduction(kind) for kind in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")},
    **{kind: pool(kind) for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D")},
    **{kind: select(kind) for kind in ("SELECT", "SELECT_V2")},
    **{kind: simple(kind, _number(1.0), dtype="bool", name="whole") for kind in COMPARISONS},
    "LEAKY_RELU": simple("LEAKY_RELU", alpha=0.2),
    "PRELU": simple("PRELU", _weights(1, 1, 8)),
    "GELU": simple("GELU"),
    "SOFTMAX": simple("SOFTMAX", beta=1.0),
    "L2_NORMALIZATION": simple("L2_NORMALIZATION"),
    "RESIZE_BILINEAR": simple("RESIZE_BILINEAR", [9, 9], shape=_PADDED, half_pixel_centers=True),
    "RESIZE_NEAREST_NEIGHBOR": simple("RESIZE_NEAREST_NEIGHBOR", [9, 9], shape=_PADDED),
    "RESHAPE": simple("RESHAPE", [36, 8], shape=(36, 8)),
    "SQUEEZE": simple("SQUEEZE", shape=IMAGE[1:]),
    "EXPAND_DIMS": simple("EXPAND_DIMS", 0, shape=(1, *IMAGE)),
    "TRANSPOSE": simple("TRANSPOSE", [0, 3, 1, 2], shape=(1, 8, 6, 6)),
    "PAD": simple("PAD", _PADDING, shape=_PADDED, name="positive"),
    "PADV2": simple("PADV2", _PADDING, _number(-5.0), shape=_PADDED),
    "MIRROR_PAD": simple("MIRROR_PAD", _PADDING, shape=_PADDED),
    "TILE": simple("TILE", [1, 2, 1, 1], shape=(1, 12, 6, 8)),
    "BROADCAST_TO": simple("BROADCAST_TO", [2, 6, 6, 8], shape=(2, 6, 6, 8)),
    "FILL": lambda net: net.op("FILL", [[2, 3], net.input(())], (2, 3)),
    "GATHER": simple("GATHER", [4, 0], shape=(1, 2, 6, 8), axis=1),
    "GATHER_ND": simple("GATHER_ND", [[0, 1], [0, 4]], shape=(2, 6, 8)),
    "SLICE": simple("SLICE", [0, 1, 1, 0], [1, 4, 4, -1], shape=(1, 4, 4, 8)),
    "STRIDED_SLICE": simple(
        "STRIDED_SLICE",
        [0] * 4,
        list(IMAGE),
        [1, 2, 2, 1],
        shape=(1, 3, 3, 8),
    ),
    "SPLIT": several("SPLIT", lambda net: [3, net.input(IMAGE)], _HALVES, Split(num_splits=2)),
    "SPLIT_V": several(
        "SPLIT_V",
        lambda net: [net.input(IMAGE), [4, 4], 3],
        _HALVES,
        Split(num_splits=2),
    ),
    "UNPACK": several("UNPACK", lambda net: [net.input([2, 30])], [(30,)] * 2, Unpack(num=2)),
    "TOPK_V2": several(
        "TOPK_V2", lambda net: [net.input([4, 30]), 5], [(4, 5)] * 2, None, ("float32", "int32")
    ),
    "CONCATENATION": simple("CONCATENATION", second("positive"), shape=(1, 6, 6, 16), axis=3),
    "PACK": simple("PACK", second("positive"), shape=(2, *IMAGE), values_count=2),
    "REVERSE_V2": simple("REVERSE_V2", [1]),
    "DYNAMIC_UPDATE_SLICE": simple(
        "DYNAMIC_UPDATE_SLICE", second("positive", (1, 2, 6, 8)), [0, 3, 0, 0]
    ),
    "DEPTH_TO_SPACE": simple("DEPTH_TO_SPACE", shape=(1, 12, 12, 2), block_size=2),
    "SPACE_TO_DEPTH": simple("SPACE_TO_DEPTH", shape=(1, 3, 3, 32), block_size=2),
    "SPACE_TO_BATCH_ND": simple(
        "SPACE_TO_BATCH_ND", [2, 2], [[1, 1], [1, 1]], shape=(4, 4, 4, 8), name="positive"
    ),
    "BATCH_TO_SPACE_ND": simple(
        "BATCH_TO_SPACE_ND", [2, 2], [[0, 0], [0, 0]], shape=IMAGE, source=(4, 3, 3, 8)
    ),
    "ARG_MAX": simple("ARG_MAX", 3, shape=IMAGE[:3], dtype="int32", name="whole"),
    "ARG_MIN": simple("ARG_MIN", 3, shape=IMAGE[:3], dtype="int32", name="whole"),
    "SHAPE": lambda net: net.op("SHAPE", [net.input([1, -1, 8])], (3,), IndexType(), "int32"),
}

# Other ways to use an op, and ops that are rewritten.
VARIANTS = {
    "table": lookup("GATHER"),
    "live product": simple("BATCH_MATMUL", second(), shape=(1, 6, 6, 6), adj_y=True),
    "transposed weights": simple("BATCH_MATMUL", _weights(5, 8), shape=(1, 6, 6, 5), adj_y=True),
    "constant on the left": lambda net: net.op(
        "BATCH_MATMUL", [net.weights(4, 6), net.input([6, 8])], (4, 8), BatchMatMul()
    ),
    "live weights": simple("FULLY_CONNECTED", second("positive", (5, 8)), None, shape=(36, 5)),
    "grouped": lambda net: net.conv(net.input(IMAGE), 6, weights=net.weights(6, 3, 3, 4)),
    "odd width": lambda net: net.dense(net.input([1, 33]), 7),
    "broadcast sum": simple("ADD", _weights(8), activation="RELU"),
    "constant minus": lambda net: net.binary("SUB", net.constant(1.0), net.input(IMAGE)),
    "over a sum": quotient(lambda net, y: net.binary("ADD", net.op("ABS", [y]), net.constant(1))),
    "over a root": quotient(lambda net, y: net.op("SQRT", [y])),
    "faint tanh": simple("TANH", name="faint"),
    "live weights and bias": simple(
        "FULLY_CONNECTED", second("y", (5, 8)), _weights(5), shape=(36, 5)
    ),
    "over constant": simple("DIV", _number(-4.0)),
    "mean of outer axes": simple("MEAN", [0, 1, 2], shape=(8,), name="positive"),
    "mean of last axis": simple("MEAN", [-1], shape=(1, 6, 6, 1), keep_dims=True),
    "long sum": simple("SUM", [1], shape=(1,), source=(1, 70_000), name="positive"),
    "long mean": simple("MEAN", [1], shape=(1,), source=(1, 70_000), name="positive"),
    "sharp softmax": simple("SOFTMAX", beta=2.0),
    "approximate gelu": simple("GELU", approximate=True),
    "floor": simple("MAXIMUM", _number(-0.5)),
    "SQUARE": simple("SQUARE"),
    "NEG": simple("NEG", name="positive"),
    "ADD_N": simple("ADD_N", second(), second("z")),
    **{f"power {n}": simple("POW", _number(n), name="positive") for n in (-0.5, 0.5, 2, 3, 4)},
    "same volume": volume_conv("SAME", 2, 1, (2, 4, 5, 3, 4)),
    "valid volume": volume_conv("VALID", 1, 2, (2, 3, 4, 2, 4)),
}


def case(build, count=9):
    """The model and its data."""
    net = Builder()
    outputs = build(net)
    model = net.model(*outputs) if isinstance(outputs, list) else net.model(outputs)
    random = np.random.default_rng(1)
    draw = {
        "positive": lambda size: random.uniform(0.5, 4, size),
        "whole": lambda size: random.integers(-2, 4, size),
        "faint": lambda size: random.normal(0, 0.01, size),
        "ids": lambda size: random.integers(0, 10, size),
        "mask": lambda size: random.random(size) < 0.5,
    }
    data = {}
    for tensor in net.inputs:
        values = draw.get(tensor.name, random.standard_normal)((count, *tensor.shape))
        data[tensor.name] = values.astype(tensor.dtype)
    return model, data
