"""Files of one op each, at the sizes that real layers have, in every type. They are for timing."""

from dataclasses import replace

import numpy as np

from quant.backends.litert.versions import operator_version
from quant.ir.graph import Op
from quant.ir.grid import Grid
from quant.ir.options import (
    Arithmetic,
    BatchMatMul,
    Blocks,
    Concatenation,
    Conv2D,
    Fused,
    Gather,
    Gelu,
    IndexType,
    LeakyRelu,
    MirrorPad,
    Pack,
    Pool2D,
    Reducer,
    Resize,
    Softmax,
    Split,
    StridedSlice,
)
from quant.ops.roles import constant_filter, filter_of, multiplications, weight_axis
from testkit.builder import Builder, tensor_of
from testkit.device_zoo import retyped

IMAGES = [(1, 2, 2, 16), (1, 14, 14, 96), (1, 32, 32, 32), (1, 64, 64, 16)]
# Side, input channels, output channels, filter size and stride.
CONVOLUTIONS = [
    *[(1, 64, 16, 1, 1), (1, 240, 240, 1, 1), (7, 96, 96, 1, 1), (14, 64, 64, 1, 1)],
    *[(32, 32, 32, 1, 1), (48, 8, 16, 1, 1), (8, 32, 32, 3, 1), (32, 16, 16, 3, 1)],
    *[(64, 3, 16, 3, 2), (7, 160, 960, 1, 1), (56, 24, 144, 1, 1), (28, 64, 64, 3, 1)],
]
DEPTHWISE = [(2, 16, 3, 1), (7, 240, 5, 1), (14, 96, 3, 1), (32, 32, 3, 1), (32, 32, 1, 1)]
DEPTHWISE += [(48, 8, 3, 1), (56, 48, 3, 2), (28, 120, 5, 1)]
DENSE = [(1, 16, 16), (1, 128, 512), (1, 1024, 1000), (16, 96, 128), (200, 32, 32), (64, 384, 1536)]
PRODUCTS = [(1, 4, 8, 4), (12, 32, 32, 32), (64, 1, 384, 1), (3, 64, 16, 64), (6, 128, 64, 128)]
_MAX_DEVICE_WORK = 3_000_000

FUNCTIONS = (
    "ABS EXP LOG SQRT RSQRT ELU HARD_SWISH LOGISTIC TANH LOG_SOFTMAX RELU NEG SQUARE SIN COS"
)
OPTIONS = {"GELU": Gelu(), "LEAKY_RELU": LeakyRelu(alpha=0.2), "SOFTMAX": Softmax()}
OPTIONS |= {"L2_NORMALIZATION": Fused(), "SPACE_TO_DEPTH": Blocks(block_size=2)}
OPTIONS |= {"DEPTH_TO_SPACE": Blocks(block_size=2)} | dict.fromkeys(FUNCTIONS.split())


def _on_image(shape):
    """Builders that take the net and its one input."""
    _, side, _, depth = shape
    margins, half = [[0, 0], [1, 1], [1, 1], [0, 0]], [1, side, side // 2, depth]

    def op(kind, *constants, opts=None, dtype="float32"):
        return lambda net, x: net.op(kind, [x, *constants], opts=opts, dtype=dtype)

    def paired(kind, other, opts=None):
        return lambda net, x: net.op(kind, [x, net.input(other, "y")], opts=opts)

    def split(net, x):
        parts = [tensor_of(f"part{index}", (*shape[:3], depth // 2)) for index in range(2)]
        net.ops.append(Op("SPLIT", [net.constant(3, "int32"), x], parts, Split(num_splits=2)))
        return parts[0]

    yield from (op(kind, opts=opts) for kind, opts in OPTIONS.items())
    for kind in ("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"):
        opts = Arithmetic() if len(kind) == 3 else None
        yield from (paired(kind, other, opts) for other in (shape, (depth,)))
    for kind in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"):
        yield from (op(kind, axes, opts=Reducer()) for axes in ([1, 2], [3]))
    window = Pool2D(filter_height=2, filter_width=2, stride_h=2, stride_w=2)
    yield from (op(kind, opts=window) for kind in ("MAX_POOL_2D", "AVERAGE_POOL_2D"))
    for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
        yield op(kind, [2 * side] * 2, opts=Resize(half_pixel_centers=True))
    yield lambda net, x: net.op("PRELU", [x, net.weights(1, 1, depth)])
    yield lambda net, x: net.op("PADV2", [x, margins, net.constant(1.0)])
    yield op("PAD", margins)
    yield op("MIRROR_PAD", margins, opts=MirrorPad())
    yield op("RESHAPE", [side * side, depth])
    yield op("TRANSPOSE", [0, 2, 1, 3])
    yield op("TRANSPOSE", [0, 3, 1, 2])
    yield op("SLICE", [0] * 4, half)
    yield op("STRIDED_SLICE", [0] * 4, half, [1] * 4, opts=StridedSlice())
    yield op("GATHER", list(range(side)), opts=Gather(axis=1))
    yield op("TILE", [1, 2, 1, 1])
    yield op("ARG_MAX", 3, opts=IndexType(), dtype="int32")
    yield paired("CONCATENATION", shape, Concatenation(axis=3))
    yield paired("PACK", shape, Pack(values_count=2))
    yield split
    yield op("QUANTIZE")
    yield op("DEQUANTIZE")


def _filters():
    """Inputs' shapes with their builders."""
    for side, depth, *layer in CONVOLUTIONS:
        yield (1, side, side, depth), lambda net, x, layer=layer: net.conv(x, *layer)
    for side, depth, *layer in DEPTHWISE:
        yield (1, side, side, depth), lambda net, x, layer=layer: net.depthwise(x, *layer)
    for rows, width, units in DENSE:
        yield (rows, width), lambda net, x, units=units: net.dense(x, units)
    for batch, rows, depth, columns in PRODUCTS:
        yield (
            (batch, rows, depth),
            lambda net, x, right=(batch, depth, columns): net.op(
                "BATCH_MATMUL", [x, net.input(right, "y")], opts=BatchMatMul()
            ),
        )
    for shape in IMAGES:
        yield shape, _upsampling


def _upsampling(net, x):
    shape = [1, 2 * x.shape[1], 2 * x.shape[2], 16]
    inputs = [shape, net.weights(16, 2, 2, x.shape[3]), x, net.weights(16)]
    return net.op("TRANSPOSE_CONV", inputs, opts=Conv2D(stride_h=2, stride_w=2))


def _typed(shape, build, compute, storage):
    """None if there is no such kernel."""
    net = Builder()
    model = net.model(build(net, net.input(shape)))
    op = net.ops[-1]
    filter = constant_filter(op)
    converts = op.kind in ("QUANTIZE", "DEQUANTIZE")
    if (not filter and (compute == "dynamic" or storage == "int4")) or (
        converts and "int" not in compute
    ):
        return None
    weights = filter and op.input(filter.index).values
    if "int" in compute:
        retyped(model, compute)
    # Real activations have a zero point, with which XNNPACK does not take a product of two.
    for tensor in net.inputs if compute == "int8" and op.kind == "BATCH_MATMUL" else ():
        tensor.grid = Grid.full("int8", tensor.grid.step, 3)
    if converts:
        real = op.input(0) if op.kind == "QUANTIZE" else op.output
        real.dtype, real.grid = "float32", None
    if filter and compute != "float32":
        axis = weight_axis(op, filter_of(op))
        scales = np.full(weights.shape[axis] if compute != "int16" else 1, 2.0**-5)
        grid = Grid.full(storage, scales, 0, axis)
        codes = op.input(filter.index).with_values(grid.encode(weights))
        op.inputs[filter.index] = replace(codes, dtype=storage, grid=grid)
        if (bias := op.optional_input(filter.bias)).grid:
            bias.grid = Grid.full(bias.dtype, scales * op.input(filter.source).grid.step)
    op.version = operator_version(op)
    return model


def models(small):
    """`small` keeps to what a microcontroller would run."""
    images = IMAGES[::2] if small else IMAGES
    layers = [*_filters(), *((shape, build) for shape in images for build in _on_image(shape))]
    forms = [("float32", ""), ("int8", "int8"), ("int16", "int8")]
    forms += [] if small else [("int8", "int4"), ("dynamic", "int8"), ("dynamic", "int4")]
    for shape, build in layers:
        for form in forms:
            model = _typed(shape, build, *form)
            if model and not (
                small and multiplications(model.subgraphs[0].ops[-1]) > _MAX_DEVICE_WORK
            ):
                yield model


def chain(kind, count):
    """Tiny int8 ops of one kind, each before an ADD."""
    net = Builder()
    x, y = net.input((1, 8)), net.input((1, 8), "y")
    for _ in range(count):
        x = net.binary("ADD", net.op(kind, [x, y], opts=Arithmetic() if kind == "ADD" else None), y)
    return retyped(net.model(x), "int8")
